//! What a calibration read, which damping it chose, and how many tokens reached each expert.

use std::sync::Arc;

use serde_json::{Map, json};

use crate::calibrate::Calibration;
use crate::flow::Output;

/// `texts` has each text's name and its count of chunks.
pub(crate) fn json(path: &str, calibration: Arc<Calibration>, texts: &[(String, usize)]) -> Output {
    let has_covariance = calibration.method.has_covariance;
    let dampings = has_covariance.then(|| calibration.dampings.clone());
    let needs = calibration
        .moments
        .needs()
        .into_iter()
        .chain(dampings.iter().flat_map(|it| it.needs()))
        .collect();
    let texts: Vec<_> =
        texts.iter().map(|(name, chunks)| json!({ "name": name, "chunks": chunks })).collect();
    Output::report(Some(path.into()), needs, move || {
        let model = &calibration.network().model;
        let tensors = calibration.moments.get().value.iter().map(|(index, sums)| {
            let mut entry = Map::new();
            entry.insert("name".into(), model.tensors[*index].name.clone().into());
            entry.insert("tokens".into(), sums.counts.clone().into());
            if let Some(dampings) = dampings.as_ref().map(|it| &it.get().value) {
                // As the shortest decimal of an f32.
                let short = |it: f32| (f64::from(it) * 100.0).round_ties_even() / 100.0;
                let inputs = sums.hessian.map(|owner| short(dampings.inputs[&owner]));
                let outputs = dampings.outputs.get(index);
                entry.insert("input_damping".into(), inputs.into());
                entry.insert("output_damping".into(), outputs.map(|it| short(it.damping)).into());
                entry.insert("share_left".into(), outputs.map_or(1.0, |it| it.share_left).into());
            }
            entry
        });
        let document = json!({
            "version": 1,
            "model": model.name(),
            "context": calibration.batch.longest(),
            "texts": texts,
            "tensors": Vec::from_iter(tensors),
        });
        Ok(format!("{document:#}\n").into())
    })
}
