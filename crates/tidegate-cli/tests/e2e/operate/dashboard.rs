//! The dashboard, in a real browser.

use serde_json::json;

use super::admitted;
use crate::support::{Backend, Browser, Server};

#[tokio::test]
async fn an_operator_finds_the_hot_key_and_bans_it_in_chromium() {
    let policy = "limits: [{name: per-user, key: user, rate: 100/365day}, {name: idle, key: team, rate: 1/s}]";
    let (server, browser) = tokio::join!(Server::serving(policy, ""), Browser::start());
    browser.send("/url", json!({"url": server.dashboard})).await;
    browser.find("//*[@id='never-matched']//td[.='per-user']").await;
    assert_eq!(browser.run("location.hash").await, "");

    let markup = "<img src=x onerror=\"document.title='run'\">\nb";
    for (user, times) in [("ann", 3), ("mallory", 60), (markup, 2)] {
        assert_eq!(admitted(&server, "user", user, times).await, times);
    }
    let (card, hottest) =
        ("//article[@data-limit='per-user']", "//table[.//th[.='Heaviest']]/tr[2]");
    browser.find(&format!("{card}//span[contains(., 'allowed')]/b[. != '0/s']")).await;
    browser
        .find(&format!("{card}{hottest}[td[1]='user=mallory' and td[2]='60' and td[3]='40 / 100']"))
        .await;
    browser.find(&format!("{card}//td[starts-with(., 'user=<img src=x')]")).await;
    browser.find("//*[@id='never-matched']//td[.='65 requests had no key']").await;
    browser.find("//*[@id='policy']/pre[contains(., 'Each user gets 100/365day')]").await;

    browser.click(&format!("{card}{hottest}//button[.='Ban']")).await;
    browser.find("//dialog[@open]//*[.='per-user: user=mallory']").await;
    browser.type_in("//dialog//input[@name='reason']", "scraping").await;
    browser.click("//dialog//button[.='Confirm']").await;
    browser.find("//*[@id='controls']//td[.='user=mallory']").await;
    assert_eq!(
        (admitted(&server, "user", "mallory", 1).await, admitted(&server, "user", "ann", 1).await),
        (0, 1)
    );
    browser.find("//*[@id='refusals']//tr[td[.='429'] and td[.='user=mallory']]").await;
    browser.find("//*[@id='audit']//td[.='scraping']").await;

    browser.type_in("//textarea", "user = mallory").await;
    browser.click("//button[.='Explain']").await;
    browser.find("//*[@id='explanation']//*[.='would be refused']").await;
    browser.click("//*[@id='explanation']//button[.='Unban']").await;
    browser.click("//dialog//button[.='Confirm']").await;
    browser.find("//*[@id='controls'][not(*)]").await;
    assert_eq!(admitted(&server, "user", "mallory", 50).await, 40, "explaining charged nothing");

    server.folder.write("policy.yaml", &policy.replace("idle", "unused"));
    browser
        .find("//div[b='The usage of unused started fresh.'][contains(., 'formerly: idle')]")
        .await;

    let outside = "performance.getEntriesByType('resource').filter((one) => !one.name.startsWith(location.origin)).length";
    assert_eq!(
        browser.run(&format!("[document.title, document.images.length, {outside}]")).await,
        json!(["Tidegate", 0, 0])
    );
    assert_eq!(browser.send("/se/log", json!({"type": "browser"})).await, json!([]));

    // Another origin's page gets nowhere, even with the token.
    browser.send("/url", json!({"url": Backend::start().await.url})).await;
    let ban = format!(
        "fetch('{}/api/ban', {{method: 'POST', headers: {{authorization: 'Bearer {}', 'content-type': 'application/json'}},
            body: JSON.stringify({{attributes: {{user: 'ann'}}, for: '1h'}})}}).then(() => 'sent', () => 'blocked')",
        server.admin,
        server.admin_token()
    );
    assert_eq!(
        (browser.run(&ban).await, admitted(&server, "user", "ann", 1).await),
        (json!("blocked"), 1)
    );
}
