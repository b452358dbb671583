//! How many trials the scale search makes for each sub-block.

use crate::quant::Effort;

/// The number of trial roundings for a sub-block of typical importance.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// Starting points for the fit.
    pub starts: usize,
    pub refits: usize,
    /// Storable grids near the fitted one, each scored by its actual rounding error.
    pub neighbours: usize,
}

/// A type's budgets for fast, default and max.
pub(crate) type Budgets = [Budget; 3];

pub(crate) const fn budgets(table: [[usize; 3]; 3]) -> Budgets {
    const fn budget([starts, refits, neighbours]: [usize; 3]) -> Budget {
        Budget { starts, refits, neighbours }
    }
    [budget(table[0]), budget(table[1]), budget(table[2])]
}

/// The minimum budgets with error feedback. It moves the values after the fit, so only a trial
/// rounding gives a grid's true error.
const FEEDBACK: Budgets = budgets([[3, 0, 0], [8, 1, 4], [24, 1, 16]]);

impl Budget {
    pub const LEAST: Self = Self { starts: 1, refits: 0, neighbours: 0 };

    pub fn of(budgets: &Budgets, effort: Effort, feedback: bool) -> Self {
        let budget = budgets[effort as usize];
        if !feedback {
            return budget;
        }
        let least = FEEDBACK[effort as usize];
        Self {
            starts: budget.starts.max(least.starts),
            refits: budget.refits.max(least.refits),
            neighbours: budget.neighbours.max(least.neighbours),
        }
    }

    /// Gives more trials to more important columns. The remaining error falls as 1 / trials, so
    /// trials grow as the square root of the importance. All lanes share the importance, so none
    /// waits for another.
    #[inline(always)]
    pub fn for_heaviness(self, relative_importance: f32) -> Self {
        let share = relative_importance.sqrt().clamp(0.7, 8.0);
        let scaled = |count: usize| (count as f32 * share + 0.5) as u16 as usize;
        let neighbours = scaled(self.neighbours);
        Self {
            starts: scaled(self.starts).max(1),
            refits: self.refits + usize::from(share > 2.0),
            neighbours: if neighbours > 1 { neighbours } else { 0 },
        }
    }
}
