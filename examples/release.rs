//! Runs a recipe through the library, then checks the release against its lock.
//!
//! `cargo run --release --example release -- RECIPE OUT`

use std::path::PathBuf;

use quantpipe::{Observer, Options, Recipe, Verification};

struct Log;

impl Observer for Log {
    fn note(&self, message: &str) {
        eprintln!("{message}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [recipe, out] = &arguments[..] else { return Err("usage: release RECIPE OUT".into()) };
    let plan = Recipe::read(recipe)?.plan(&Options::new(out))?;
    plan.warnings().iter().for_each(|warning| eprintln!("{}", warning.render(false)));
    let summary = plan.run(&Log)?;
    println!("{summary}");
    if let Some(lock) = summary.lock() {
        println!("{}", Verification::new(lock).run(&Log)?);
    }
    Ok(())
}
