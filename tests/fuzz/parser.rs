//! Hands each input to the parser that `$PARSER` names, as a file in the working directory.

#![no_main]

use std::num::NonZeroUsize;
use std::{env, fs};

use quantpipe::{Description, Error, Options, Recipe, Verification};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parser = env::var("PARSER").unwrap();
    let file = format!("input.{parser}");
    fs::write(&file, bytes).unwrap();
    let outcome = match parser.as_str() {
        "recipe" => Recipe::read(&file).map(drop),
        "gguf" => describe(&file).and_then(|()| quantize(&file, "'Q4_0'", "gguf")),
        "mnn" => describe(&file).and_then(|()| quantize(&file, "{ bits = 4 }", "mnn")),
        "imatrix" => describe(&file),
        "lock" => describe(&file).and_then(|()| Verification::new(&file).run(&()).map(drop)),
        _ => panic!("no parser is called {parser}"),
    };
    // Drawing a fault slices the recipe at its span, which can fail too.
    for diagnostic in outcome.err().iter().flat_map(Error::diagnostics) {
        assert!(!diagnostic.render(false).is_empty());
    }
});

fn describe(file: &str) -> Result<(), Error> {
    Description::of(file).map(|description| drop((description.to_json(), description.to_string())))
}

/// Describing reads headers only. This decodes the weights, and writes the headers again.
fn quantize(file: &str, type_: &str, format: &str) -> Result<(), Error> {
    let recipe = format!(
        "version = 1
        stages.a = {{ kind = 'load', source = '{file}' }}
        stages.b = {{ kind = 'quantize', input = 'a', type = {type_}, effort = 'fast' }}
        stages.c = {{ kind = 'encode', input = 'b', format = '{format}', path = 'out.{format}' }}"
    );
    fs::write("recipe.toml", recipe).unwrap();
    fs::remove_dir_all("out").ok();
    let options = Options::new("out").threads(NonZeroUsize::MIN);
    Recipe::read("recipe.toml").unwrap().plan(&options)?.run(&()).map(drop)
}
