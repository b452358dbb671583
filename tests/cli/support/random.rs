//! Seeded numbers that are the same on every machine.

pub struct Random(pub u64);

impl Random {
    /// In [0, 1), from a 64-bit linear congruential generator.
    pub fn uniform(&mut self) -> f32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 40) as f32 / (1 << 24) as f32
    }

    /// Bell-shaped, with mean 0 and this standard deviation.
    pub fn weights(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let mut bell = || (0..3).map(|_| 2.0 * self.uniform() - 1.0).sum::<f32>();
        (0..count).map(|_| bell() * deviation).collect()
    }
}
