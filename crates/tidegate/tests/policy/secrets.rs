//! What is shown of a key gives no credential away.

use tidegate::{Request, operate::CounterKey};

use crate::engine;

fn key(settings: &str, attribute: &str, value: &str) -> CounterKey {
    let (engine, _) =
        engine(&format!("{settings}\nlimits: [{{name: l, key: {attribute}, rate: 1/s}}]"));
    engine.admin().keys_of(&Request::new().with(attribute, value)).unwrap().remove(0)
}

#[test]
fn a_guess_at_a_key_cannot_be_checked_against_what_is_shown() {
    // Whoever guesses has the same policy and the same program, but another secret.
    let guesses: Vec<_> = (0..4).map(|_| key("", "header.x-api-key", "123456")).collect();
    assert!(guesses[1..].iter().all(|guess| guess.id() != guesses[0].id()));
    for guess in guesses {
        assert_eq!(guess.shown(), format!("header.x-api-key=…{}", &guess.id()[..4]));
    }
}

#[test]
fn the_policy_says_what_is_secret_and_the_default_is_safe() {
    let (company, uuid) = ("北京天河信息技术发展有限公司", "0b9e6c1e-7c53-4c2e-9d0a-5f1d2c3b4a59");
    for (settings, attribute, value, is_shown) in [
        ("", "header.x-user-otp", "493817", false),
        ("", "header.x-tenant", company, false),
        ("public: Header.X-Tenant", "header.x-tenant", company, true),
        ("", "company", company, true),
        ("", "monkey", "george", true),
        ("", "jwt.sub", "ann", true),
        ("secret: [jwt.sub]", "jwt.sub", "ann", false),
        ("", "account", uuid, false),
        ("public: [account]", "account", uuid, true),
        ("secret: [ip]", "ip", "192.0.2.1", false),
    ] {
        assert_eq!(
            key(settings, attribute, value).shown().contains(value),
            is_shown,
            "{attribute}"
        );
    }
}

crate::stores::on_every_store!(
    a_guess_at_a_key_cannot_be_checked_against_what_is_shown,
    the_policy_says_what_is_secret_and_the_default_is_safe,
);
