use serde_json::json;

use super::*;

/// Each row as a stream of bits, cut into words. `padded` starts a word for a code that does not fit.
fn pack(codes: &[usize], width: usize, bits: usize, padded: bool) -> Vec<u32> {
    let row = |codes: &[usize]| {
        let mut stream = Vec::new();
        for code in codes {
            if padded && stream.len() % 32 + bits > 32 {
                stream.resize(stream.len().next_multiple_of(32), 0);
            }
            stream.extend((0..bits).map(|bit| (code >> bit & 1) as u32));
        }
        let word = |bits: &[u32]| bits.iter().rev().fold(0, |word, bit| word << 1 | bit);
        Vec::from_iter(stream.chunks(32).map(word))
    };
    codes.chunks(width).flat_map(row).collect()
}

/// One matrix, with scales and zero points `[rows, groups]`.
struct Matrix {
    codes: Vec<usize>,
    zeros: Vec<usize>,
    scales: Vec<f32>,
    group_of: Vec<i32>,
}

impl Matrix {
    fn new(random: &mut Random, [rows, width]: [usize; 2], bits: usize, group: usize) -> Self {
        let count = rows * width.div_ceil(group);
        Self {
            codes: several(random, rows * width, 1 << bits),
            zeros: several(random, count, 1 << bits),
            scales: random.normals(count),
            group_of: (0..width).map(|column| (column / group) as i32).collect(),
        }
    }

    fn shuffle(&mut self, random: &mut Random) {
        self.group_of.sort_by_cached_key(|_| random.next());
    }

    fn values(&self) -> Vec<f32> {
        let width = self.group_of.len();
        let groups = self.scales.len() / (self.codes.len() / width);
        let value = |(at, &code): (usize, &usize)| {
            let group = at / width * groups + self.group_of[at % width] as usize;
            (code as f32 - self.zeros[group] as f32) * self.scales[group]
        };
        self.codes.iter().enumerate().map(value).collect()
    }
}

#[test]
fn compressed_tensors_of_any_bits_and_shape_read_back() {
    let random = &mut Random::new(1);
    for case in 0..128 {
        let bits = 1 + case % 8;
        let [symmetric, shuffled, stacked, by_channel, padded] =
            [(); 5].map(|()| below(random, 2) == 0);
        // In narrower rows the two packings may take as many words.
        let (rows, width) = (1 + below(random, 20), 640 + below(random, 40));
        let group = if by_channel { width } else { [32, 48, 128][below(random, 3)] };
        let (groups, stack) = (width.div_ceil(group), if stacked { &[3][..] } else { &[] });
        let (mut codes, mut zeros, mut scales, mut table, mut expected) =
            (vec![], vec![], vec![], vec![], vec![]);
        for _ in 0..stack.iter().product() {
            let mut matrix = Matrix::new(random, [rows, width], bits, group);
            if symmetric {
                matrix.zeros.fill(1 << (bits - 1));
            }
            if shuffled {
                matrix.shuffle(random);
            }
            codes.extend(pack(&matrix.codes, width, bits, padded));
            let columns = pack(&transposed(&matrix.zeros, groups), rows, bits, padded);
            zeros.extend(transposed(&columns, columns.len() / groups));
            expected.extend(matrix.values());
            scales.extend(matrix.scales);
            table.extend(matrix.group_of);
        }
        let (mut file, count) = (File::default(), expected.len() / rows / width);
        let shape = |matrix: &[usize]| [stack, matrix].concat();
        let words = codes.len() / count / rows;
        file.add("m.weight_packed", Dtype::I32, &shape(&[rows, words]), &codes);
        file.add("m.weight_scale", Dtype::F32, &shape(&[rows, groups]), &scales);
        file.add("m.weight_shape", Dtype::I64, &[2], &[rows as i64, width as i64]);
        file.add("m.input_zero_point", Dtype::I8, &[1], &[3i8]);
        if !symmetric {
            let words = zeros.len() / count / groups;
            file.add("m.weight_zero_point", Dtype::I32, &shape(&[words, groups]), &zeros);
        }
        if shuffled {
            file.add("m.weight_g_idx", Dtype::I32, &shape(&[width]), &table);
        }
        let size = if by_channel { -1 } else { group as i64 };
        let weights = json!({ "num_bits": bits, "symmetric": symmetric, "group_size": size });
        let keys = json!({ "quant_method": "compressed-tensors", "config_groups": {
            "others": { "targets": ["Linear", "re:n"], "weights": { "num_bits": 9 - bits } },
            "this": { "targets": [(["m", "re:.?m$"][case / 8 % 2])], "weights": weights },
        }});
        file.check(&keys, "m.weight", &shape(&[rows, width]), &expected);
    }
}

#[test]
fn gptq_of_any_bits_and_either_format_reads_back() {
    let random = &mut Random::new(2);
    for case in 0..64 {
        let bits = [2, 3, 4, 8][case % 4];
        let [is_v1, shuffled, by_channel, dynamic] = [(); 4].map(|()| below(random, 2) == 0);
        let [rows, width] = [(); 2].map(|()| 32 * (1 + below(random, 3)));
        let group = if by_channel { width } else { [16, 32, 64][below(random, 3)] };
        let (mut matrix, mut file) =
            (Matrix::new(random, [rows, width], bits, group), File::default());
        if shuffled {
            matrix.shuffle(random);
        }
        if shuffled || dynamic {
            file.add("m.g_idx", Dtype::I32, &[width], &matrix.group_of);
        }
        let (groups, words) = (width.div_ceil(group), width * bits / 32);
        let codes = transposed(&pack(&matrix.codes, width, bits, false), words);
        file.add("m.qweight", Dtype::I32, &[words, rows], &codes);
        let zeros = matrix.zeros.iter().map(|zero| zero.wrapping_sub(is_v1.into()));
        let zeros = pack(&transposed(&Vec::from_iter(zeros), groups), rows, bits, false);
        file.add("m.qzeros", Dtype::I32, &[groups, rows * bits / 32], &zeros);
        file.add("m.scales", Dtype::F32, &[groups, rows], &transposed(&matrix.scales, groups));
        let own = json!({ "bits": bits, "group_size": if by_channel { -1 } else { group as i64 } });
        let mut keys = if dynamic { json!({ "bits": 4, "dynamic": { "+:m": own } }) } else { own };
        keys["quant_method"] = json!("gptq");
        keys["desc_act"] = json!(shuffled);
        keys["checkpoint_format"] = json!(if is_v1 { "gptq" } else { "gptq_v2" });
        file.check(&keys, "m.weight", &[rows, width], &matrix.values());
    }
}

#[test]
fn awq_reads_back_with_and_without_zero_points() {
    let random = &mut Random::new(3);
    for has_zeros in [true, false].repeat(8) {
        let (rows, groups) = (8 * (1 + below(random, 6)), 1 + below(random, 4));
        let (width, mut file) = (16 * groups, File::default());
        let mut matrix = Matrix::new(random, [rows, width], 4, 16);
        let words = |codes: &[usize], width| {
            let codes = transposed(codes, width);
            let order = |eight: &[usize]| [0, 2, 4, 6, 1, 3, 5, 7].map(|at| eight[at]);
            pack(&Vec::from_iter(codes.chunks(8).flat_map(order)), rows, 4, false)
        };
        match has_zeros {
            true => {
                file.add("m.qzeros", Dtype::I32, &[groups, rows / 8], &words(&matrix.zeros, groups))
            }
            false => matrix.zeros.fill(8),
        }
        file.add("m.qweight", Dtype::I32, &[width, rows / 8], &words(&matrix.codes, width));
        file.add("m.scales", Dtype::F32, &[groups, rows], &transposed(&matrix.scales, groups));
        let keys = json!({
            "quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM",
            "zero_point": has_zeros,
        });
        file.check(&keys, "m.weight", &[rows, width], &matrix.values());
    }
}

#[test]
fn tables_of_integers_keep_their_bytes_under_any_method() {
    let (experts, hashes) = ([7i32, 0, 255, 1 << 30], [i64::MAX, -3, (1 << 53) + 1]);
    let mut file = File::default();
    file.add("layers.0.ffn.gate.tid2eid", Dtype::I32, &[2, 2], &experts);
    file.add("ple_embedding.layer_multipliers", Dtype::I64, &[3], &hashes);
    for method in ["fp8", "mxfp4", "modelopt", "compressed-tensors", "gptq", "awq", "hqq"] {
        let nodes = read(&file.bytes().0, &json!({ "quant_method": method }));
        for (name, (dtype, extents, bytes)) in &file.0 {
            let node = &nodes[name];
            assert_eq!(node.encoding().to_string(), dtype.to_string());
            assert_eq!(node.shape().extents(), extents);
            assert_eq!(node.root().1.tile(0..node.shape().rows()).unwrap().bytes(), bytes);
        }
    }
}
