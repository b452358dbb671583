//! The first four moments of a stream of numbers, in a form that merges.

/// Population moments. What is undefined is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Summary {
    pub count: u64,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    pub stddev: Option<f64>,
    pub skewness: Option<f64>,
    /// 3 for a Gaussian.
    pub kurtosis: Option<f64>,
}

/// Sums of powers about a centre near the data, so that a large mean costs no precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Moments {
    pub count: u64,
    pub min: f64,
    pub max: f64,
    pub centre: f64,
    /// Σ(x − centre)ᵏ for k from 1 to 4.
    pub sums: [f64; 4],
}

impl Moments {
    #[inline(always)]
    pub fn push(&mut self, x: f64) {
        if self.count == 0 {
            *self = Self { count: 0, min: x, max: x, centre: x, sums: [0.0; 4] };
        }
        let d = x - self.centre;
        self.add(1, x, x, [d, d * d, d * d * d, (d * d) * (d * d)]);
    }

    /// Merges without moving the centre. That is quick, and accurate for a few thousand parts.
    #[inline(always)]
    pub fn absorb(&mut self, other: &Self) {
        match (self.count, other.count) {
            (_, 0) => {}
            (0, _) => *self = *other,
            _ => self.add(other.count, other.min, other.max, other.about(self.centre)),
        }
    }

    /// Merges and moves the centre to the mean, which stays accurate for any number of parts.
    pub fn merge(&mut self, other: &Self) {
        self.absorb(other);
        if self.count > 0 {
            let mean = self.centre + self.sums[0] / self.count as f64;
            (self.sums, self.centre) = (self.about(mean), mean);
        }
    }

    #[inline(always)]
    fn add(&mut self, count: u64, min: f64, max: f64, [s1, s2, s3, s4]: [f64; 4]) {
        self.count += count;
        // Not `f64::min`, which may pick either zero.
        self.min = if min < self.min { min } else { self.min };
        self.max = if max > self.max { max } else { self.max };
        self.sums = [self.sums[0] + s1, self.sums[1] + s2, self.sums[2] + s3, self.sums[3] + s4];
    }

    /// Σ(x − point)ᵏ for k from 1 to 4.
    #[inline(always)]
    pub fn about(&self, point: f64) -> [f64; 4] {
        self.shifted(self.centre - point)
    }

    /// Σ(x − centre + d)ᵏ, by the binomial theorem.
    #[inline(always)]
    pub fn shifted(&self, d: f64) -> [f64; 4] {
        let ([s1, s2, s3, s4], nd) = (self.sums, self.count as f64 * d);
        [
            s1 + nd,
            s2 + d * (2.0 * s1 + nd),
            s3 + d * (3.0 * s2 + d * (3.0 * s1 + nd)),
            s4 + d * (4.0 * s3 + d * (6.0 * s2 + d * (4.0 * s1 + nd))),
        ]
    }

    /// Σx².
    #[inline(always)]
    pub fn energy(&self) -> f64 {
        self.about(0.0)[1]
    }

    pub fn root_mean_square(&self) -> Option<f64> {
        (self.count > 0).then(|| (self.energy() / self.count as f64).sqrt())
    }

    pub fn summary(&self) -> Summary {
        if self.count == 0 {
            return Summary::default();
        }
        let count = self.count as f64;
        let offset = self.sums[0] / count;
        let [_, variance, third, fourth] = self.shifted(-offset).map(|sum| sum / count);
        Summary {
            count: self.count,
            min: Some(self.min),
            max: Some(self.max),
            mean: Some(self.centre + offset),
            stddev: Some(variance.max(0.0).sqrt()),
            skewness: finite(third / variance / variance.sqrt()),
            kurtosis: finite(fourth / variance / variance),
        }
    }
}

pub(super) fn finite(number: f64) -> Option<f64> {
    number.is_finite().then_some(number)
}

impl FromIterator<f64> for Summary {
    fn from_iter<I: IntoIterator<Item = f64>>(numbers: I) -> Self {
        let mut moments = Moments::default();
        numbers.into_iter().for_each(|number| moments.push(number));
        moments.summary()
    }
}
