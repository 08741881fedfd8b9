//! Branches and loops.

use melior::dialect::scf;
use melior::ir::Region;

use super::builder::{MlirBuilder, Reg};
use super::types::Ty;

impl<'c> MlirBuilder<'c> {
    /// Runs `body` where the scalar `condition` holds, or always if there is none.
    pub fn when(&self, condition: Option<Reg>, body: impl FnOnce()) {
        let Some(condition) = condition else { return body() };
        let (region, ()) = self.region(&[], |_| {
            body();
            self.yields(&[]);
        });
        self.append(scf::r#if(self.value(condition), &[], region, Region::new(), self.location()));
    }

    /// An `scf.if` with results of these types. `arm` builds the region for `true`, and then for `false`.
    pub fn branch<E>(
        &self,
        condition: Reg,
        results: &[Ty],
        mut arm: impl FnMut(bool) -> Result<Vec<Reg>, E>,
    ) -> Result<Vec<Reg>, E> {
        let (then, otherwise) = (self.yielding(&[], |_| arm(true))?, self.yielding(&[], |_| arm(false))?);
        let types = self.types(results.iter().copied());
        Ok(self.results(scf::r#if(self.value(condition), &types, then, otherwise, self.location()), results))
    }

    /// An `scf.for` over `start..end`. `body` takes the counter and the carried values, and returns the next ones.
    pub fn repeat<E>(
        &self,
        [start, end]: [Reg; 2],
        initial: &[Reg],
        body: impl FnOnce(&[Reg]) -> Result<Vec<Reg>, E>,
    ) -> Result<Vec<Reg>, E> {
        let operands = [&[start, end, self.constant(end.ty, 1)], initial].concat();
        let params: Vec<Ty> = [end].iter().chain(initial).map(|reg| reg.ty).collect();
        let region = self.yielding(&params, body)?;
        Ok(self.op("scf.for", &operands).region(region).results(&params[1..]))
    }

    /// An `scf.while` that runs `attempt` on `first`. That returns whether to run again, and on which value.
    pub fn retry(&self, first: Reg, attempt: impl FnOnce(Reg) -> (Reg, Reg)) {
        let (before, ()) = self.region(&[first.ty], |params| {
            let (again, next) = attempt(params[0]);
            self.append(scf::condition(self.value(again), &[self.value(next)], self.location()));
        });
        let (after, ()) = self.region(&[first.ty], |next| self.yields(next));
        self.append(scf::r#while(&[self.value(first)], &[self.ty(first.ty)], before, after, self.location()));
    }

    /// A region that yields what `body` returns.
    fn yielding<E>(&self, params: &[Ty], body: impl FnOnce(&[Reg]) -> Result<Vec<Reg>, E>) -> Result<Region<'c>, E> {
        let (region, outcome) = self.region(params, |params| body(params).map(|results| self.yields(&results)));
        outcome.map(|()| region)
    }

    fn yields(&self, results: &[Reg]) {
        self.append(scf::r#yield(&self.values(results), self.location()));
    }
}
