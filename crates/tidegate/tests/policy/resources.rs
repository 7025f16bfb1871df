//! A namespace's resources reach its own traffic and nothing else.

use std::sync::Arc;

use tidegate::{Engine, Policy, Request, document::Document, policy::Resource};

const OWN: &str = "
attributes: {user: {from: header.key, table: {k: ann}}}
namespaces:
  a: {hosts: ['*.test', A.example], domains: mesh-a}
  b: {hosts: b.test}
limits: [{name: own, match: {path: /own}, rate: 0/s}]";

fn engine(resources: &[(&str, &str, &str)]) -> (Engine, Vec<String>) {
    let parse = |(namespace, name, spec): &(&str, &str, &str)| {
        vec![Arc::new(Resource::new(namespace, name, Document::new("spec", spec)).unwrap())]
    };
    let resources: Vec<_> = resources.iter().map(parse).collect();
    let (policy, reports) = OWN.parse::<Policy>().unwrap().with_resources(&resources, None);
    let errors = reports.iter().flat_map(|report| &report.errors).map(ToString::to_string);
    (Engine::new(policy).unwrap(), errors.collect())
}

fn request(attributes: &str) -> Request<'_> {
    attributes.split(' ').filter_map(|pair| pair.split_once('=')).collect()
}

fn refuser(engine: &Engine, attributes: &str) -> String {
    let decision = engine.check(&request(attributes)).unwrap();
    if decision.is_allowed() { "nobody".into() } else { decision.limit().unwrap_or("deny").into() }
}

#[test]
fn each_request_has_one_owner() {
    let closed = "limits: [{name: l, rate: 0/s}]";
    let (engine, errors) = engine(&[("b", "r", closed), ("a", "r", closed)]);
    assert_eq!(errors, [""; 0]);
    for (attributes, expected) in [
        ("host=x.y.test", "a/r/l"),
        ("host=a.EXAMPLE.:443", "a/r/l"),
        ("host=b.test", "b/r/l"),
        ("host=b.test domain=shared", "b/r/l"),
        ("host=b.test domain=mesh-a", "a/r/l"),
        ("host=b.test namespace=a", "b/r/l"),
        ("host=test", "nobody"),
        ("namespace=a", "nobody"),
    ] {
        assert_eq!(refuser(&engine, attributes), expected, "{attributes}");
    }
}

#[test]
fn no_setting_reaches_past_its_resource() {
    let grasping = "
attributes: {user: {from: header.other}, tier: {from: user, default: gold}}
allow: {path: '/*'}
deny: [{host: '*', method: PUT}, {ip: 0.0.0.0/0}]
limits: [{name: l, key: [user, tier], rate: 0/s, on_missing: deny, cost: weight}]";
    let (engine, errors) = engine(&[
        ("a", "grasping", grasping),
        ("a", "other", "limits: [{name: l, match: [{path: /other}, {tier: gold}], rate: 0/s}]"),
        ("b", "bad", "limits: [{name: l, key: header.x, rate: 1/s, replaces: own}]"),
        ("b", "r", "limits: [{name: l, key: user, rate: 0/s}]"),
    ]);
    assert!(errors.len() == 1 && errors[0].contains("no limit named `own`"), "{errors:?}");
    for (attributes, expected) in [
        ("host=a.test", "a/grasping/l"),
        ("host=a.test path=/x", "nobody"),
        ("host=a.test path=/x method=PUT", "deny"),
        ("host=a.test path=/own", "own"),
        ("host=a.test path=/other", "a/other/l"),
        ("host=b.test path=/x method=PUT ip=nonsense weight=heavy header.other=bob", "nobody"),
        ("host=b.test path=/x header.key=k", "b/r/l"),
    ] {
        assert_eq!(refuser(&engine, attributes), expected, "{attributes}");
    }
    let keys = engine.admin().keys_of(&request("user=ann").only("b/r/l")).unwrap();
    assert_eq!(
        keys.iter().map(|key| (key.limit(), key.shown())).collect::<Vec<_>>(),
        [("b/r/l", "user=ann")]
    );
    assert_eq!(engine.admin().keys_of(&request("user=ann")).unwrap().len(), 2);
}

#[test]
fn traffic_cannot_be_given_twice() {
    for (owned, words) in
        [("{hosts: X.test}", "`a` owns this already"), ("{hosts: 'x*.test'}", "not a host")]
    {
        let error = format!("namespaces: {{a: {{hosts: x.test}}, b: {owned}}}")
            .parse::<Policy>()
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

crate::stores::on_every_store!(
    each_request_has_one_owner,
    no_setting_reaches_past_its_resource,
    traffic_cannot_be_given_twice,
);

#[test]
fn formerly_reaches_only_the_counters_of_its_own_resource() {
    let (running, _) = engine(&[("a", "r", "limits: [{name: l, rate: 1/h}]")]);
    assert_eq!(refuser(&running, "host=a.test"), "nobody");
    for former in ["l", "a/r/l", "../../a/r/l"] {
        let spec = format!("limits: [{{name: m, formerly: '{former}', rate: 1/h}}]");
        let (next, errors) =
            engine(&[("a", "r", "limits: [{name: m, formerly: l, rate: 1/h}]"), ("b", "r", &spec)]);
        assert_eq!(errors, [""; 0]);
        running.reload(Policy::clone(&next.policy())).unwrap();
        assert_eq!(refuser(&running, "host=a.test"), "a/r/m");
        assert_eq!(refuser(&running, "host=b.test"), "nobody", "{former}");
    }
    let shared = "limits: [{name: l, rate: 1/h}, {name: m, formerly: l, rate: 1/h}]";
    assert!(engine(&[("a", "r", shared)]).1[0].contains("would share the counters of `l`"));
}

#[test]
fn a_resource_cannot_take_a_name_that_a_limit_of_the_server_has_had() {
    let own: Policy = OWN.replace("name: own,", "name: own, formerly: a/r/l,").parse().unwrap();
    let spec = Document::new("spec", "limits: [{name: l, rate: 1/h}]");
    let resource = Arc::new(Resource::new("a", "r", spec).unwrap());
    let (_, reports) = own.with_resources(&[vec![resource]], None);
    assert!(reports[0].errors[0].to_string().contains("the server's own policy"));
}
