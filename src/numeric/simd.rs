//! Picks the instruction set at run time. Kernels are written once, over 16 lanes.

use std::cell::Cell;
use std::sync::LazyLock;

use fearless_simd::Level;

use crate::error::{Result, fault};

/// The logical vector width. It is the same everywhere, so that sums are taken in one order.
pub(crate) const LANES: usize = 16;

pub(crate) type F32s<S> = fearless_simd::f32x16<S>;
pub(crate) type U32s<S> = fearless_simd::u32x16<S>;

/// Runs `$body` compiled for the chosen instruction set. What it calls must be `#[inline(always)]`
/// or use `vectorize!`. This has fewer arms than `fearless_simd::dispatch`, which
/// saves a copy of every kernel.
macro_rules! dispatch {
    ($simd:ident => $body:expr) => {
        match $crate::numeric::simd::level() {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512(token) => $crate::numeric::simd::dispatch!(@enter token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2(token) => $crate::numeric::simd::dispatch!(@enter token, $simd, $body),
            _ => $crate::numeric::simd::dispatch!(@enter $crate::numeric::simd::baseline(), $simd, $body),
        }
    };
    (@enter $token:expr, $simd:ident, $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    }};
}
pub(crate) use dispatch;

/// Compiles `$body` for the token's instruction set, in a function that is not itself inlined.
macro_rules! vectorize {
    ($simd:expr, $body:expr) => {
        fearless_simd::Simd::vectorize(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorize;

#[cfg(target_arch = "x86_64")]
pub(crate) fn baseline() -> fearless_simd::Sse2 {
    Level::baseline().as_sse2().expect("x86-64 has SSE2")
}

#[cfg(target_arch = "aarch64")]
pub(crate) fn baseline() -> fearless_simd::Neon {
    Level::baseline().as_neon().expect("AArch64 has NEON")
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn baseline() -> fearless_simd::Fallback {
    fearless_simd::Fallback::new()
}

/// Whether a register holds all 16 lanes, as in AVX-512. Then 16 accumulators stay in registers.
#[inline(always)]
pub(crate) fn has_many_registers<S: fearless_simd::Simd>(_: S) -> bool {
    size_of::<S::f32s>() == size_of::<[f32; LANES]>()
}

/// The instruction sets that pipe is compiled for, best first, each if this processor has it.
fn compiled() -> Vec<(&'static str, Option<Level>)> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        ("avx512", best.as_avx512().map(Level::Avx512)),
        ("avx2", best.as_avx2().map(Level::Avx2)),
        ("baseline", Some(Level::Sse2(baseline()))),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [(if cfg!(target_arch = "aarch64") { "neon" } else { "baseline" }, Some(best))];
    levels.into()
}

static CHOSEN: LazyLock<Result<(&'static str, Level)>> = LazyLock::new(|| {
    let cap = std::env::var("PIPE_SIMD").unwrap_or_default().to_lowercase();
    let allowed: &[&str] = match cap.as_str() {
        "" | "avx512" => &["avx512", "avx2"],
        "avx2" => &["avx2"],
        "baseline" | "neon" => &[],
        _ => {
            let fault = fault!("PIPE_SIMD is `{cap}`, which is not an instruction set");
            return Err(fault.hint("use baseline, avx2, avx512 or neon, or unset it"));
        }
    };
    let levels: Vec<_> =
        compiled().into_iter().filter_map(|(name, it)| Some((name, it?))).collect();
    Ok(*levels.iter().find(|(name, _)| allowed.contains(name)).unwrap_or(&levels[levels.len() - 1]))
});

thread_local! {
    static FORCED: Cell<Option<Level>> = const { Cell::new(None) };
}

/// The name of the instruction set in use, or what is wrong with `PIPE_SIMD`.
pub(crate) fn chosen() -> Result<&'static str> {
    CHOSEN.clone().map(|(name, _)| name)
}

pub(crate) fn level() -> Level {
    let forced = if cfg!(test) { FORCED.get() } else { None };
    forced.unwrap_or_else(|| CHOSEN.as_ref().map_or(Level::baseline(), |(_, level)| *level))
}

/// Runs `work` on this thread once for each instruction set, and asserts that the results agree.
/// It reports those that the processor lacks as skipped.
#[cfg(test)]
pub(crate) fn same_at_every_level<T: PartialEq>(mut work: impl FnMut() -> T) -> T {
    use std::io::Write;

    thread_local!(static IS_FIRST_CALL: Cell<bool> = const { Cell::new(true) });
    let (expected, is_first_call) = (work(), IS_FIRST_CALL.replace(false));
    for (name, level) in compiled() {
        let Some(level) = level else {
            if is_first_call {
                // The harness would hide `eprintln!` in a test that passes.
                let test = std::thread::current().name().unwrap_or_default().to_owned();
                let notice =
                    format!("test {test} with {name} ... SKIPPED: not on this processor\n");
                std::io::stderr().write_all(notice.as_bytes()).unwrap();
            }
            continue;
        };
        FORCED.set(Some(level));
        let found = work();
        FORCED.set(None);
        assert!(found == expected, "{name} gives another result");
    }
    expected
}
