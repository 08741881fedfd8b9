//! Moving lanes within and between vectors.

use super::builder::{MlirBuilder, Reg};
use super::types::Ty;
use crate::mlir::FixedAttribute;

/// The words that a lane was unpacked from, and its number among their lanes.
pub(super) type Origin = (Reg, usize);

impl MlirBuilder<'_> {
    /// Each lane of `x`, as a scalar.
    pub fn split(&self, x: Reg) -> Vec<Reg> {
        if x.ty.lanes == 1 {
            return vec![x];
        }
        self.op("vector.to_elements", &[x]).results(&vec![x.ty.with_lanes(1); x.ty.lanes])
    }

    /// `parts`, laid end to end.
    pub fn join(&self, parts: &[Reg]) -> Reg {
        self.pick(parts, 0..parts.iter().map(|part| part.ty.lanes).sum())
    }

    /// A scalar in each of `lanes` lanes; a vector as it is.
    pub fn splat(&self, x: Reg, lanes: usize) -> Reg {
        self.cast("vector.broadcast", x, x.ty.with_lanes(lanes))
    }

    /// Applies `scalar` to each lane of `operands`.
    pub fn each_lane(&self, operands: &[Reg], scalar: impl Fn(&[Reg]) -> Reg) -> Reg {
        let split: Vec<Vec<Reg>> = operands.iter().map(|&operand| self.split(operand)).collect();
        let lane = |lane: usize| scalar(&split.iter().map(|lanes| lanes[lane]).collect::<Vec<_>>());
        self.join(&(0..split[0].len()).map(lane).collect::<Vec<_>>())
    }

    /// Whether every lane of `x` is true.
    pub fn all(&self, x: Reg) -> Reg {
        if x.ty.lanes == 1 {
            return x;
        }
        let kind = self.context.fixed_attribute(FixedAttribute::AndReduction);
        self.op("vector.reduction", &[x]).with("kind", kind).result(x.ty.with_lanes(1))
    }

    /// Whether any lane of a mask is set.
    pub fn any(&self, mask: Reg) -> Reg {
        let not = |x: Reg| self.uniform("arith.xori", &[x, self.constant(x.ty, 1)]);
        not(self.all(not(mask)))
    }

    /// The chosen `lanes` of `parts` laid end to end.
    pub fn pick(&self, parts: &[Reg], lanes: impl IntoIterator<Item = usize>) -> Reg {
        let places: Vec<(Reg, usize)> =
            parts.iter().flat_map(|&part| (0..part.ty.lanes).map(move |lane| (part, lane))).collect();
        let sources: Vec<(Reg, usize)> = lanes.into_iter().map(|lane| places[lane]).collect();
        let picked = self.assemble(&sources);
        let mut origins = self.origins.borrow_mut();
        if let Some(own) = sources.iter().map(|(part, lane)| Some(origins.get(part)?[*lane])).collect() {
            origins.insert(picked, own);
        }
        picked
    }

    /// The lane of `table` at each of `places`, modulo their number.
    pub fn look_up(&self, table: Reg, places: Reg) -> Reg {
        if table.ty.lanes == 1 {
            return table;
        }
        let places = self.uniform("arith.andi", &[places, self.constant(places.ty, table.ty.lanes as u64 - 1)]);
        self.each_lane(&[places], |place| {
            self.op("llvm.extractelement", &[table, place[0]]).result(table.ty.with_lanes(1))
        })
    }

    /// The vector of `sources`, each a lane of another.
    fn assemble(&self, sources: &[(Reg, usize)]) -> Reg {
        let mut used: Vec<Reg> = Vec::new();
        for (part, _) in sources {
            if !used.contains(part) {
                used.push(*part);
            }
        }
        let ty = used[0].ty.with_lanes(sources.len());
        match used[..] {
            [x] if x.ty.lanes == 1 => self.splat(x, ty.lanes),
            [x] if ty.lanes == 1 => self
                .op("vector.extract", &[x])
                .with("static_position", self.i64_array(&[sources[0].1 as i64]))
                .result(ty),
            _ if used.iter().all(|part| part.ty.lanes == 1) => {
                self.op("vector.from_elements", &Vec::from_iter(sources.iter().map(|&(part, _)| part))).result(ty)
            }
            _ => self.merge(&used, sources),
        }
    }

    /// The vector of two or more `sources`, which come from `parts`.
    ///
    /// Each half of the parts is merged first, with its lanes in their final order. A transpose then becomes rounds
    /// of interleaving, in which each register is made from just two.
    fn merge(&self, parts: &[Reg], sources: &[(Reg, usize)]) -> Reg {
        let from_pair = |a: Reg, b: Reg| {
            self.shuffle(a, b, sources.iter().map(|&(part, lane)| if part == a { lane } else { a.ty.lanes + lane }))
        };
        match *parts {
            [x] if x.ty.lanes == 1 => self.splat(x, sources.len()),
            [x] => from_pair(x, x),
            [a, b] if a.ty == b.ty && a.ty.lanes > 1 => from_pair(a, b),
            _ => {
                let (first, second) = parts.split_at(parts.len() / 2);
                let (left, right): (Vec<_>, Vec<_>) = sources.iter().partition(|(part, _)| first.contains(part));
                let width = left.len().max(right.len()).max(2);
                let [a, b] = [(first, left), (second, right)].map(|(parts, mut own): (_, Vec<(Reg, usize)>)| {
                    own.resize(width, own[0]);
                    self.merge(parts, &own)
                });
                let mut next = [0..width, width..2 * width];
                let position = |(part, _): &(Reg, usize)| next[usize::from(second.contains(part))].next();
                self.shuffle(a, b, sources.iter().filter_map(position))
            }
        }
    }

    fn shuffle(&self, a: Reg, b: Reg, positions: impl Iterator<Item = usize>) -> Reg {
        let mask: Vec<i64> = positions.map(|position| position as i64).collect();
        self.op("vector.shuffle", &[a, b]).with("mask", self.i64_array(&mask)).result(a.ty.with_lanes(mask.len()))
    }

    /// The bits of `x` as integers of `bits` each, which are at least as wide as its lanes.
    ///
    /// Shifts, unlike a bitcast, still fold with the conversions around them once a GPU's vectors are split.
    pub fn pack(&self, x: Reg, bits: usize) -> Reg {
        let (lane_bits, per_word) = (x.ty.bits(), bits / x.ty.bits());
        if let Some(words) = self.original_words(x, bits) {
            return words;
        }
        let wide = self.resize(self.bitcast(x, Ty::int(lane_bits, x.ty.lanes)), bits, false);
        if per_word == 1 {
            return wide;
        }
        let placed = self.uniform("arith.shli", &[wide, self.sequence(wide.ty, |lane| lane % per_word * lane_bits)]);
        let field = |position: usize| self.pick(&[placed], (position..x.ty.lanes).step_by(per_word));
        (1..per_word).fold(field(0), |words, position| self.uniform("arith.ori", &[words, field(position)]))
    }

    /// The words of `bits` each that `x` was unpacked from, if it holds them whole. LLVM does not see this for bytes.
    fn original_words(&self, x: Reg, bits: usize) -> Option<Reg> {
        let (origins, per_word) = (self.origins.borrow().get(&x)?.clone(), bits / x.ty.bits());
        let whole = |lanes: &[Origin]| {
            let (words, first) = lanes[0];
            let is_run = lanes.iter().copied().eq((first..first + per_word).map(|lane| (words, lane)));
            (is_run && words.ty.bits() == bits && first % per_word == 0).then_some((words, first / per_word))
        };
        Some(self.assemble(&origins.chunks(per_word).map(whole).collect::<Option<Vec<_>>>()?))
    }

    /// The reverse of [`MlirBuilder::pack`].
    pub fn unpack(&self, words: Reg, ty: Ty) -> Reg {
        let per_word = words.ty.bits() / ty.bits();
        if per_word == 1 {
            return self.bitcast(words, ty);
        }
        let repeated = self.pick(&[words], (0..ty.lanes).map(|lane| lane / per_word));
        let shifts = self.sequence(repeated.ty, |lane| lane % per_word * ty.bits());
        let lanes = self.resize(self.uniform("arith.shrui", &[repeated, shifts]), ty.bits(), false);
        self.origins.borrow_mut().insert(lanes, (0..ty.lanes).map(|lane| (words, lane)).collect());
        lanes
    }
}
