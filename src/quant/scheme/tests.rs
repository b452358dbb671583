use super::*;
use crate::numeric::random::Random;
use crate::numeric::simd::same_at_every_level;
use crate::quant::{Effort, Encoding, Loss};

const WIDTH: usize = 256;

fn in_each_float() -> impl Iterator<Item = Scheme> {
    let floats = [GgmlType::BF16, GgmlType::F16, GgmlType::F32];
    Scheme::all().flat_map(move |(_, scheme)| floats.map(|float| Scheme { float, ..scheme }))
}

fn rounded(scheme: Scheme, values: &[f32], effort: Effort) -> (Vec<u8>, Vec<f32>) {
    let bytes = same_at_every_level(|| {
        let mut bytes = vec![0; values.len() / WIDTH * scheme.row_bytes(WIDTH)];
        let request = Request { values, width: WIDTH, weights: None, effort };
        scheme.encode(request, None, &mut bytes).unwrap();
        bytes
    });
    let mut found = values.to_vec();
    scheme.decode(&bytes, WIDTH, &mut found);
    (bytes, found)
}

fn is_storable(float: GgmlType, number: f32) -> bool {
    let (mut bytes, mut back) = (vec![0; float.block_bytes()], [0.0]);
    let request = Request { values: &[number], width: 1, weights: None, effort: Effort::Fast };
    float.encode(request, &mut bytes).unwrap();
    float.decode(&bytes, &mut back);
    back == [number]
}

#[test]
fn names_parse_to_what_prints_them() {
    assert_eq!(Scheme::all().count(), 32);
    for (name, scheme) in Scheme::all() {
        assert_eq!(Scheme::from_name(&name.to_lowercase()), Some(scheme));
        assert_eq!(Encoding::Scheme(scheme).to_string(), name);
    }
}

#[test]
fn every_group_can_be_stored_whatever_its_values() {
    let mut values = Random::new(5).normals(7 * WIDTH);
    let edits: [fn(f32) -> f32; 6] =
        [|_| 0.0, |x| x * 1e-30, |x| x.abs() + 3.0, |x| -x.abs() - 3.0, |_| 0.7, |x| x * 5e3];
    for (row, edit) in values.chunks_mut(WIDTH).zip(edits) {
        row.iter_mut().for_each(|value| *value = edit(*value));
    }
    for scheme in in_each_float() {
        let (bytes, found) = rounded(scheme, &values, Effort::Default);
        for (exact, found) in values.chunks(WIDTH).zip(found.chunks(WIDTH)) {
            let loss = Loss::of(exact, found, WIDTH, None);
            assert!(loss.error <= 0.16 * loss.signal + 1e-10, "{scheme:?}: {loss:?}");
        }
        for (Group { scale, other }, codes) in scheme.groups(&bytes, WIDTH) {
            assert!(codes.iter().all(|&code| usize::from(code) < 1 << scheme.bits()));
            let is_plain = scale > 0.0 && is_storable(scheme.float, scale);
            let is_sound = match scheme.numbers {
                Numbers::Signed(_) => is_plain && other == 0.0,
                Numbers::Biased(_) => is_plain && is_storable(scheme.float, other),
                Numbers::ZeroPoint => is_plain && (0..16).any(|it| it as f32 * -scale == other),
                Numbers::Fp8 | Numbers::Fp8Block => is_plain && !codes.contains(&0x7f),
                Numbers::Nvfp4 => is_storable(GgmlType::F8_E4M3, scale) && other.is_normal(),
                Numbers::Mxfp4 => scale.is_normal() && scale.to_bits() << 9 == 0,
            };
            assert!(is_sound, "{scheme:?}: {scale} and {other}");
        }
    }
}

#[test]
fn integers_lose_less_than_the_libraries_own_rounding() {
    let values = Random::new(6).normals(16 * WIDTH);
    for (_, scheme) in Scheme::all().filter(|it| it.1.is_of_integers()) {
        let (scheme, top) = (Scheme { float: GgmlType::F32, ..scheme }, (1 << scheme.bits()) - 1);
        let plain = values.chunks(scheme.group_in(WIDTH)).flat_map(|group| {
            let fold = |pick: fn(f32, f32) -> f32| group.iter().copied().fold(group[0], pick);
            let (least, greatest, top) = (fold(f32::min), fold(f32::max), top as f32);
            let scale = match scheme.numbers {
                Numbers::Signed(_) => 2.0 * greatest.max(-least) / top,
                _ => (greatest - least) / top,
            };
            let offset = match scheme.numbers {
                Numbers::Signed(_) => -(top + 1.0) / 2.0 * scale,
                Numbers::ZeroPoint => (least / scale).round() * scale,
                _ => least,
            };
            group
                .iter()
                .map(move |x| ((x - offset) / scale).round().clamp(0.0, top) * scale + offset)
        });
        let error = |found: &[f32]| Loss::of(&values, found, WIDTH, None).error;
        let [usual, most] =
            [Effort::Default, Effort::Max].map(|it| error(&rounded(scheme, &values, it).1));
        let plain = error(&Vec::from_iter(plain));
        assert!(most <= usual * 1.001 && usual < plain, "{scheme}: {most}, {usual}, {plain}");
    }
}

#[test]
fn mxfp4_holds_its_own_values_exactly() {
    let scheme = Scheme::from_name("MLX_MXFP4").unwrap();
    let once = rounded(scheme, &Random::new(7).normals(4 * WIDTH), Effort::Default).1;
    assert_eq!(rounded(scheme, &once, Effort::Default).1, once);
}
