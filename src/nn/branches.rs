//! Modules that wrap others: with norms around one, or with several side by side.

use super::{Module, Moe, Norm, Param, Pass, Space, Wiring};
use crate::autograd::Var;

pub(crate) struct Normed {
    before: Option<Norm>,
    module: Box<dyn Module>,
    after: Option<Norm>,
}

impl Normed {
    pub fn new(before: Option<Norm>, module: impl Module + 'static, after: Option<Norm>) -> Self {
        Self { before, module: module.boxed(), after }
    }

    pub fn before(norm: Norm, module: impl Module + 'static) -> Self {
        Self::new(Some(norm), module, None)
    }
}

impl Module for Normed {
    fn moe(&self) -> Option<&Moe> {
        self.module.moe()
    }

    fn params(&self) -> Vec<&Param> {
        let norms = self.before.iter().chain(&self.after).flat_map(Norm::params);
        norms.chain(self.module.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let normed = |pass: &mut Pass<'t>, norm: &'t Option<Norm>, value: Var| match norm {
            Some(norm) => norm.forward(pass, &value),
            None => value,
        };
        let input = normed(pass, &self.before, input.clone());
        let output = self.module.forward(pass, &input);
        normed(pass, &self.after, output)
    }

    fn wiring(&self) -> Wiring<'_> {
        let mut wiring = self.module.wiring();
        if let Some(norm) = &self.before {
            let group = norm.feeding(Space::Normed, std::mem::take(&mut wiring.readers));
            wiring.groups.splice(0..0, group);
        }
        let why = "it has a norm after each sublayer, whose weight has no matrix to move into";
        Wiring { obstacle: self.after.as_ref().map(|_| why).or(wiring.obstacle), ..wiring }
    }
}

/// The sum of two modules of one input.
pub(crate) struct Parallel<A, B>(pub A, pub B);

impl<A: Module, B: Module> Module for Parallel<A, B> {
    fn moe(&self) -> Option<&Moe> {
        self.0.moe().or(self.1.moe())
    }

    fn params(&self) -> Vec<&Param> {
        [self.0.params(), self.1.params()].concat()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (first, second) = (self.0.forward(pass, input), self.1.forward(pass, input));
        pass.add(&first, &second)
    }

    fn wiring(&self) -> Wiring<'_> {
        self.0.wiring().and(self.1.wiring())
    }
}
