//! Handles a mapped input that is truncated, or that its disk fails to read.
//!
//! The kernel answers such a read with SIGBUS, which would kill the process with no message. The
//! handler maps zeros over the file and marks it as lost, so that the run fails with its name.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// The length and the `lost` flag of each map, by its address.
type Maps = BTreeMap<usize, (usize, Arc<AtomicBool>)>;

/// The handler may take this lock: it runs on the thread that read a map, and no thread reads one
/// while it holds the lock.
fn maps() -> MutexGuard<'static, Maps> {
    static MAPS: Mutex<Maps> = Mutex::new(BTreeMap::new());
    MAPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The action that SIGBUS had before.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Protects one map. It must be dropped before the map is.
#[derive(Debug)]
pub(super) struct Guard(usize);

impl Guard {
    /// `map` is the whole of a read-only map of a file, and `lost` is set when a read of it fails.
    pub fn new(map: &memmap2::Mmap, lost: Arc<AtomicBool>) -> Self {
        PREVIOUS.get_or_init(install);
        maps().insert(map.as_ptr().addr(), (map.len(), lost));
        Self(map.as_ptr().addr())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        maps().remove(&self.0);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and `handle` has the signature that SA_SIGINFO needs.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// The read that failed is tried again when this returns.
extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for SIGBUS holds the address.
    let address = unsafe { (*info).si_addr() };
    if !replace_with_zeros(address)
        && let Some(previous) = PREVIOUS.get()
    {
        // SAFETY: `previous` came from the kernel. The address is in none of our maps, so the
        // previous handler gets the signal when the read is retried.
        unsafe { libc::sigaction(signal, previous, std::ptr::null_mut()) };
    }
}

/// Returns whether the address was in a guarded map, which can now be read.
fn replace_with_zeros(address: *mut c_void) -> bool {
    let maps = maps();
    let below = maps.range(..=address.addr()).next_back();
    let Some((&start, (length, lost))) = below.filter(|(at, map)| address.addr() - *at < map.0)
    else {
        return false;
    };
    lost.store(true, SeqCst);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    // SAFETY: the range is exactly a live read-only map of ours, and it stays mapped and readable.
    let zeros =
        unsafe { libc::mmap(address.with_addr(start), *length, libc::PROT_READ, flags, -1, 0) };
    zeros != libc::MAP_FAILED
}
