//! The custom resource's definition, made from the policy's own schema.

use serde_json::{Map, Value, json};
use tidegate::{Policy, policy::Resource};

use super::object::{GROUP, KIND, PLURAL, VERSION};

pub(crate) fn definition() -> anyhow::Result<String> {
    let mut policy: Value = serde_json::from_str(&Policy::json_schema())?;
    if let Some(settings) = policy["properties"].as_object_mut() {
        settings.retain(|name, _| {
            name != "$schema" && !Resource::SERVER_SETTINGS.contains(&name.as_str())
        });
    }
    let mut spec = structural(&policy, &policy["definitions"]);
    spec["nullable"] = false.into();
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let condition = json!({"type": "object", "properties": {
        "type": text, "status": text, "reason": text, "message": text, "observedGeneration": number,
        "lastTransitionTime": {"type": "string", "format": "date-time"},
    }});
    let status = json!({"type": "object", "properties": {
        "conditions": {"type": "array", "items": condition},
        "observedGeneration": number,
        "limits": {"type": "integer", "description": "How many of its limits are in force."},
        "generationInForce": {"type": "integer", "description": "The last good version."},
        "specInForce": {"type": "string", "description": "That version, for servers that start while a later one is bad."},
    }});
    let accepted = ".status.conditions[?(@.type==\"Accepted\")]";
    let column = |name, kind, path: &str| json!({"name": name, "type": kind, "jsonPath": path});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{PLURAL}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.to_lowercase(), "shortNames": ["rlp"]},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    column("Accepted", "string", &format!("{accepted}.status")),
                    column("Limits", "integer", ".status.limits"),
                    column("Age", "date", ".metadata.creationTimestamp"),
                    column("Message", "string", &format!("{accepted}.message")),
                ],
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "description": "Rate limits for the traffic that this namespace owns.",
                    "required": ["spec"],
                    "properties": {"spec": spec, "status": status},
                }},
            }],
        },
    });
    Ok(format!("# Written by `tidegate schema --crd`.\n{}", serde_saphyr::to_string(&definition)?))
}

/// Kubernetes takes no references, and one type for each field or none.
///
/// It would also drop a misspelt or blank setting without a word, and a limit that has lost its `match` is for
/// everyone. So both are kept, for the status to tell of.
fn structural(schema: &Value, definitions: &Value) -> Value {
    let forms = forms(schema, definitions);
    let types =
        |form: &Value| form["type"].as_array().cloned().unwrap_or(vec![form["type"].clone()]);
    let mut kinds: Vec<_> =
        forms.iter().flat_map(|form| types(form)).filter(|kind| kind != "null").collect();
    kinds.dedup();
    let mut made = match (&kinds[..], &forms[..]) {
        ([kind], [form]) if kind == "array" => {
            json!({"type": kind, "items": structural(&form["items"], definitions)})
        }
        ([kind], [form]) if kind == "object" && form["additionalProperties"].is_object() => {
            json!({"type": kind, "additionalProperties": structural(&form["additionalProperties"], definitions)})
        }
        ([kind], [form]) if kind == "object" => {
            let fields = form["properties"].as_object().into_iter().flatten();
            let fields: Map<_, _> = fields
                .map(|(name, field)| (name.clone(), structural(field, definitions)))
                .collect();
            json!({"type": kind, "properties": fields, "x-kubernetes-preserve-unknown-fields": true})
        }
        ([kind], _) if kind == "boolean" || kind == "string" => json!({"type": kind}),
        _ => json!({"x-kubernetes-preserve-unknown-fields": true}),
    };
    let words = forms.iter().map(|form| {
        form["enum"].as_array().cloned().or_else(|| Some(vec![form.get("const")?.clone()]))
    });
    if let Some(words) = words.collect::<Option<Vec<_>>>().filter(|words| !words.is_empty()) {
        made = json!({"type": "string", "enum": words.concat()});
    }
    made["nullable"] = true.into();
    for (name, copied) in [
        ("description", schema.get("description")),
        ("required", forms.first().and_then(|form| form.get("required"))),
    ] {
        if let Some(copied) = copied.filter(|_| name == "description" || made["type"] == "object") {
            made[name] = copied.clone();
        }
    }
    made
}

/// Each shape that a value can have, but for null.
fn forms<'a>(schema: &'a Value, definitions: &'a Value) -> Vec<&'a Value> {
    if let Some(name) = schema["$ref"].as_str().and_then(|reference| reference.rsplit('/').next()) {
        return forms(&definitions[name], definitions);
    }
    match ["anyOf", "oneOf", "allOf"].into_iter().find_map(|list| schema[list].as_array()) {
        Some(choices) => choices.iter().flat_map(|choice| forms(choice, definitions)).collect(),
        None if schema["type"] == "null" => Vec::new(),
        None => vec![schema],
    }
}
