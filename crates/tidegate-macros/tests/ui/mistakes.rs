use tidegate::{Refused, rate_limit};

#[rate_limit("100/fortnight")]
fn bad_period() -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("100")]
fn no_period() -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("1/s", burst = 0)]
fn bad_burst() -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("1/s", kye = 1)]
fn typo() -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("1/s", wait = "soon")]
fn bad_wait() -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("1/s")]
fn returns_nothing() {}

#[rate_limit("1/s", wait)]
fn returns_a_future() -> impl Future<Output = ()> {
    async {}
}

fn main() {}
