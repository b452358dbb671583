//! The library's public API. It must stay stable, so it is small and its fields are private.

mod error;
mod inspect;
mod run;
mod verify;

pub use crate::exec::{Observer, Shard};
pub use error::{Diagnostic, Error};
pub use inspect::Description;
pub use run::{Options, Plan, Recipe, Summary};
pub use verify::{Verification, Verified};

/// The JSON schema of recipes, which editors and [`Recipe::read`] both use.
pub fn schema() -> String {
    format!("{:#}", crate::recipe::schema())
}

/// A commented recipe that suits the model at `source`, which is what `load` takes.
pub fn starter_recipe(source: &str) -> Result<String, Error> {
    Ok(crate::report::starter::recipe(source)?)
}

fn json(document: &impl serde::Serialize) -> String {
    format!("{:#}", serde_json::json!(document))
}
