//! Shards share a calibration and an evaluation, to the bytes of one run.

use crate::limits::{DENSE, EXPERTS, project, sums};

#[test]
fn shards_leave_no_measurement_to_the_assembly() {
    for model in [DENSE, EXPERTS] {
        let [whole, shared] = [model; 2].map(project);
        whole.run(&[]).succeeds();
        let round = || {
            std::thread::scope(|scope| {
                let shard = |shard| {
                    let shared = &shared;
                    scope.spawn(move || shared.run(&["--shard", shard, "--threads=1"]).succeeds())
                };
                ["1/3", "2/3", "3/3"].map(shard).map(|it| it.join().unwrap())
            })
        };
        let first = round();
        assert!(first.iter().any(|it| it.mentions("calibrating")));
        assert!(!first.iter().any(|it| it.mentions("evaluating")));
        let second = round();
        assert!(!second.iter().any(|it| it.mentions("calibrating") || it.mentions("writing")));
        let assembly = shared.run(&[]).succeeds();
        for phase in ["calibrating", "gradients", "factoring", "choosing", "evaluating"] {
            assert!(!assembly.mentions(phase), "{phase}");
        }
        assert_eq!(sums(&shared), sums(&whole));
    }
}

#[test]
fn the_assembly_does_what_shards_left_undone() {
    let [whole, shared] = [DENSE; 2].map(project);
    whole.run(&[]).succeeds();
    for _ in 0..2 {
        assert!(!shared.run(&["--shard=2/40"]).succeeds().mentions("evaluating"));
    }
    assert!(!shared.run(&[]).succeeds().mentions("calibrating"));
    assert_eq!(sums(&shared), sums(&whole));
}
