//! The library's public API. It must stay stable, so it is small and its fields are private.

mod cache;
mod error;
mod inspect;
mod run;
mod starter;
mod verify;

pub use crate::exec::{Observer, Shard};
pub use cache::{clear_cache, describe_cache};
pub use error::{Diagnostic, Error};
pub use inspect::Description;
pub use run::{Options, Plan, Recipe, Summary};
pub use starter::Starter;
pub use verify::{Verification, Verified};

/// The JSON schema of recipes, which editors and [`Recipe::read`] both use.
pub fn schema() -> String {
    format!("{:#}", crate::recipe::schema())
}

/// The recipe of a plain [`Starter`], to be saved in the working directory.
pub fn starter_recipe(source: &str) -> Result<String, Error> {
    Starter::new(source).recipe(".")
}

/// The bytes of a size as recipes write it, such as `8GB` or `512MiB`.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    Ok(crate::format::parse_size(text)? as u64)
}

fn json(document: &impl serde::Serialize) -> String {
    format!("{:#}", serde_json::json!(document))
}
