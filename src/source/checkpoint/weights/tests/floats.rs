use serde_json::json;

use super::*;
use crate::quant::{Encoding, GgmlType, e4m3};

/// Random bytes, and the two E2M1 values of each.
fn fp4(random: &mut Random, count: usize) -> (Vec<u8>, Vec<f32>) {
    let codes = several(random, count, 16);
    let value = |code: &usize| {
        let (exponent, mantissa) = ((code >> 1 & 3) as i32, (code & 1) as f32 / 2.0);
        let size =
            if exponent == 0 { mantissa } else { libm::ldexpf(1.0 + mantissa, exponent - 1) };
        if code & 8 == 0 { size } else { -size }
    };
    let bytes = codes.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8);
    (bytes.collect(), codes.iter().map(value).collect())
}

fn bytes(random: &mut Random, count: usize, range: std::ops::Range<usize>) -> Vec<u8> {
    several(random, count, range.len()).iter().map(|byte| (range.start + byte) as u8).collect()
}

#[test]
fn mxfp4_becomes_ggmls_blocks_in_every_spelling() {
    let random = &mut Random::new(4);
    for case in 0..32 {
        let [experts, rows, blocks] = [3, 9, 4].map(|limit| 1 + below(random, limit));
        let (codes, mut expected) = fp4(random, experts * rows * blocks * 32);
        let exponents = bytes(random, experts * rows * blocks, 0..250);
        for (values, &exponent) in expected.chunks_mut(32).zip(&exponents) {
            values.iter_mut().for_each(|it| *it = libm::ldexpf(*it, i32::from(exponent) - 127));
        }
        let (method, name, dtype, row, scale, scale_type) = [
            ("mxfp4", "m_blocks", Dtype::U8, vec![blocks, 16], "m_scales", Dtype::U8),
            ("fp8", "m.weight", Dtype::I8, vec![blocks * 16], "m.scale", Dtype::F8_E8M0),
            ("fp8", "m.weight", Dtype::F4, vec![blocks * 32], "m.weight_scale_inv", Dtype::U8),
            (
                "compressed-tensors",
                "m.weight_packed",
                Dtype::U8,
                vec![blocks * 16],
                "m.weight_scale",
                Dtype::U8,
            ),
        ][case % 4]
            .clone();
        let mut file = File::default();
        file.add(name, dtype, &[vec![experts, rows], row].concat(), &codes);
        file.add(scale, scale_type, &[experts, rows, blocks], &exponents);
        let keys = json!({ "quant_method": method });
        let node = file.check(&keys, "m.weight", &[experts, rows, blocks * 32], &expected);
        assert_eq!(node.encoding(), Encoding::Ggml(GgmlType::MXFP4));
        let extents = node.root().1.extents(0..1);
        assert_eq!(extents.iter().map(|it| it.range.len()).sum::<usize>(), node.row_bytes());
    }
}

#[test]
fn fp4_under_scales_that_are_no_exponents_becomes_floats() {
    let ((codes, expected), mut file) = (fp4(&mut Random::new(5), 64), File::default());
    file.add("m.weight", Dtype::U8, &[2, 16], &codes);
    file.add("m.scale", Dtype::F32, &[2, 1], &[1f32; 2]);
    let node = file.check(&Value::Null, "m.weight", &[2, 32], &expected);
    assert_eq!(node.encoding(), Encoding::F32);
}

#[test]
fn nvfp4_has_a_global_scale_for_a_stack_a_matrix_or_each_half() {
    let random = &mut Random::new(6);
    for (global_shape, divides) in
        [&[][..], &[1], &[3], &[3, 1], &[3, 2]].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (codes, mut expected) = fp4(random, 3 * 4 * 48);
        let (scales, globals) =
            (bytes(random, 36, 0..127), random.normals(global_shape.iter().product()));
        for (block, values) in expected.chunks_mut(16).enumerate() {
            let (scale, global) = (e4m3(scales[block]), globals[block * globals.len() / 36]);
            let scale = if divides { scale / global } else { scale * global };
            values.iter_mut().for_each(|value| *value *= scale);
        }
        let (method, name, global) = match divides {
            true => ("compressed-tensors", "m.weight_packed", "m.weight_global_scale"),
            false => ("modelopt", "m.weight", "m.weight_scale_2"),
        };
        let mut file = File::default();
        file.add(name, Dtype::U8, &[3, 4, 24], &codes);
        file.add("m.weight_scale", Dtype::F8_E4M3, &[3, 4, 3], &scales);
        file.add(global, Dtype::F32, global_shape, &globals);
        file.check(&json!({ "quant_method": method }), "m.weight", &[3, 4, 48], &expected);
    }
}

#[test]
fn stacked_fp8_takes_the_scale_of_its_expert_and_block() {
    let random = &mut Random::new(7);
    let blocks = json!({ "quant_method": "fp8", "weight_block_size": [4, 5] });
    let [modelopt, fbgemm] = ["modelopt", "fbgemm_fp8"].map(|it| json!({ "quant_method": it }));
    let group = |weights: Value| {
        json!({ "quant_method": "compressed-tensors", "config_groups": {
            "group": { "targets": ["Linear"], "weights": weights },
        }})
    };
    let by_tensor = group(json!({ "type": "float", "strategy": "tensor" }));
    let by_block =
        group(json!({ "type": "float", "strategy": "block", "block_structure": [4, 5] }));
    for (keys, name, extents, [height, width]) in [
        (&blocks, "m_scale_inv", &[2, 2, 3][..], [4, 5]),
        (&blocks, "m_scale_inv", &[], [12, 12]),
        (&fbgemm, "m_scale", &[2, 6, 1], [1, 12]),
        (&fbgemm, "m_scale", &[2, 1, 12], [6, 1]),
        (&modelopt, "m_weight_scale", &[2], [6, 12]),
        (&modelopt, "m_weight_scale", &[2, 1, 2, 1, 3, 1], [3, 4]),
        (&by_tensor, "m_scale", &[2, 2], [3, 12]),
        (&by_block, "m_scale", &[2, 2, 3], [4, 5]),
    ] {
        let (codes, scales) =
            (bytes(random, 144, 128..255), random.normals(extents.iter().product()));
        let (down, across) = (6usize.div_ceil(height), 12usize.div_ceil(width));
        let value = |(at, &code): (usize, &u8)| {
            let band = at / 72 * down + at / 12 % 6 / height;
            e4m3(code) * scales[(band * across + at % 12 / width) % scales.len()]
        };
        let mut file = File::default();
        file.add("m", Dtype::F8_E4M3, &[2, 6, 12], &codes);
        file.add(name, Dtype::F32, extents, &scales);
        file.add("m_activation_scale", Dtype::F32, &[], &[2f32]);
        file.check(keys, "m", &[2, 6, 12], &Vec::from_iter(codes.iter().enumerate().map(value)));
    }
}

#[test]
fn the_shards_of_a_table_share_its_scale() {
    let mut file = File::default();
    file.add("t.shard_0.weight", Dtype::F8_E4M3, &[1, 2], &[0x38u8, 0x40]);
    file.add("t.shard_1.weight", Dtype::F8_E4M3, &[1, 2], &[0xb8u8, 0x30]);
    file.add("t.weight_scale", Dtype::F32, &[1], &[3f32]);
    let keys = json!({ "quant_method": "fp8", "weight_block_size": [1, 1] });
    let nodes = read(&file.bytes().0, &keys);
    let values: Vec<_> = nodes.values().map(|node| node.rows(0..1).unwrap().values).collect();
    assert_eq!(values, [[3.0, 6.0], [-3.0, 1.5]]);
}
