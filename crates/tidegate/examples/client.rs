//! Asks a Tidegate server before each job, and then calls a limited API politely.
//!
//! ```sh
//! tidegate demo
//! cargo run -p tidegate --features client,polite --example client
//! ```

use tidegate::{
    Ending, Request,
    client::{Client, Polite, WhenDown},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = std::env::args().nth(1).unwrap_or("http://127.0.0.1:8080".into());
    let api = std::env::args().nth(2).unwrap_or("http://127.0.0.1:8000/hello".into());

    let limits = Client::new(&server)?.when_down(WhenDown::Deny);
    for job in 1..=3 {
        // The cost is a guess, which is corrected once the job is done.
        let mut answer = limits.check(&Request::new().with("user", "bob").cost(5).settle()).await?;
        if !answer.is_allowed() {
            println!("job {job}: refused; retry after {:?}", answer.retry_after());
        } else if let Some(ticket) = answer.take_ticket() {
            ticket.finish(Ending::success().with_cost(8)).await?;
            println!("job {job}: done");
        }
    }

    let http = Polite::new().build(reqwest::Client::builder().no_proxy())?;
    for call in 1..=3 {
        println!("call {call}: {}", http.get(&api).send().await?.status());
    }
    Ok(())
}
