//! Recipes past the stated limits, and mangled ones.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{START, compile_with};

#[track_caller]
fn assert_refused(text: &str, phrase: &str) {
    let faults = compile_with(text, &[]).err().expect("it is refused");
    assert!(faults.iter().any(|fault| fault.message.contains(phrase)), "{:?}", faults.first());
}

fn numbers(count: usize) -> String {
    format!("{:?}", Vec::from_iter(0..count))
}

#[test]
fn stages_are_counted_before_they_are_made() {
    let looping = |loops: &str| {
        format!("{START}stages.a = {{ kind = 'stats', input = 'model', for_each = {{ {loops} }} }}")
    };
    let graph = compile_with(&looping(&format!("a = {}", numbers(1023))), &[]).unwrap();
    assert_eq!(graph.instances().len(), 1024);
    assert_refused(&looping(&format!("a = {}", numbers(1024))), "more than 1024 stages");
    let product = format!("a = {0}, b = {0}, c = {0}, d = {0}", numbers(1000));
    assert_refused(&looping(&product), "more than 1024 stages");
    let many: String = (0..1024).map(|index| format!("stages.s{index} = {{}}\n")).collect();
    assert_refused(&format!("{START}{many}"), "1025 stages");
}

#[test]
fn size_and_nesting_are_limited() {
    assert_refused(&format!("{START}#{}", "x".repeat(1 << 20)), "at most 1 MiB");
    assert_refused(&format!("{START}{} = 1", "k".repeat(257)), "at most 256 bytes");
    for depth in [17, 100_000] {
        let lists = format!("{START}a = {}{}", "[".repeat(depth), "]".repeat(depth));
        assert_refused(&lists, "nested more than 16");
        assert_refused(&format!("{START}{}a = 1", "a.".repeat(depth)), "nested more than 16");
    }
}

#[test]
fn variables_cannot_multiply_without_end() {
    let doubling = (1..64).map(|at| format!("v{at} = '${{v{0}}}${{v{0}}}'\n", at - 1));
    let text = format!("{START}[vars]\nv0 = 'x'\n{}", doubling.collect::<String>());
    assert_refused(&text, "over 16 MiB");
}

#[test]
fn a_flood_of_faults_is_cut_short() {
    let keys: String = (0..50_000).map(|index| format!("key{index} = 1\n")).collect();
    let faults = compile_with(&format!("{START}{keys}"), &[]).err().unwrap();
    assert_eq!(faults.len(), 101);
    assert!(faults[100].message.contains("stopped looking"));
}

const WORDS: &[&str] = &[
    "'a'",
    "'b'",
    "'model'",
    "'${v}'",
    "'${n}'",
    "'$'",
    "'é/..'",
    "''",
    "0",
    "-1.5",
    "true",
    "[]",
    "{}",
    "[1, 2]",
    "['${v}', {}]",
    "{ n = [1, 2] }",
    "{ v = [] }",
    "{ sigma = '${v}' }",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_keys_give_a_graph_or_located_faults(
        keys in prop::collection::btree_map(
            prop::sample::select(&["vars.v", "stages.a.input", "stages.a.reference", "stages.c",
                "stages.a.for_each", "stages.b.for_each", "stages.b.reference", "stages.b.big",
                "stages.b.json", "stages.a.json", "stages.a.match", "stages.model.for_each"][..]),
            prop::sample::select(WORDS),
            0..8,
        )
    ) {
        let mut text = "version = 1\nstages.model.kind = 'load'\nstages.model.source = 'm'
            stages.a.kind = 'stats'\nstages.b.kind = 'stats'\nstages.b.input = 'a'\n".to_owned();
        text.extend(keys.iter().map(|(key, value)| format!("{key} = {value}\n")));
        for fault in compile_with(&text, &[]).err().into_iter().flatten() {
            prop_assert!(fault.span.is_some() && fault.hint.is_some(), "{fault:?}");
            prop_assert!(!fault.message.contains("variant"), "{fault:?}");
        }
    }
}
