//! Times one type's encoder on one thread. `benches/encoders.py` runs it beside ggml's.
//!
//! Arguments: `TYPE EFFORT WIDTH VALUES [IMPORTANCE [HADAMARD_BLOCK]]`, the files holding raw f32.
//! The kernels are not public, so their source is compiled in.
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../src/error.rs"]
mod error;
#[path = "../src/numeric/mod.rs"]
mod numeric;
#[path = "../src/quant/mod.rs"]
mod quant;
#[path = "../src/tensor/mod.rs"]
mod tensor;

use std::error::Error;
use std::time::{Duration, Instant};

use quant::{Covariance, GgmlType, Loss, Request, Weights};

const TILE_ROWS: usize = 64;
const REPEATS: usize = 3;

fn read(path: &str) -> std::io::Result<Vec<f32>> {
    Ok(bytemuck::pod_collect_to_vec(&std::fs::read(path)?))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [kind, effort, width, values, optional @ ..] = &arguments[..] else {
        return Err("run this through benches/encoders.py".into());
    };
    let kind = GgmlType::from_name(kind).ok_or("no such type")?;
    let (effort, width) =
        (serde_json::from_value(effort.as_str().into())?, width.parse::<usize>()?);
    let mut values = read(values)?;
    let channels = optional.first().map(|path| read(path)).transpose()?;
    let block = optional.get(1).map(|block| block.parse()).transpose()?;
    if let Some(block) = block {
        numeric::hadamard::transform(&mut values, block);
    }
    let covariance = block.map_or(Covariance::Diagonal, Covariance::Hadamard);
    let weights = channels.as_ref().map(|channels| Weights { channels, covariance, factor: None });

    let (mut time, mut loss) = (Duration::ZERO, Loss::default());
    for values in values.chunks(TILE_ROWS * width) {
        let (mut bytes, mut rounded) = (vec![0; kind.bytes(values.len())], vec![0.0; values.len()]);
        let mut quickest = Duration::MAX;
        for _ in 0..REPEATS {
            let start = Instant::now();
            kind.encode(Request { values, width, weights, effort }, &mut bytes)
                .map_err(|_| "a value is too large")?;
            quickest = quickest.min(start.elapsed());
        }
        time += quickest;
        kind.decode(&bytes, &mut rounded);
        loss += Loss::of(values, &rounded, width, weights);
    }
    println!(
        "{}",
        serde_json::json!({ "seconds": time.as_secs_f64(), "error": loss.error, "signal": loss.signal })
    );
    Ok(())
}
