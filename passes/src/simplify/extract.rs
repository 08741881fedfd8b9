//! Choosing one node for each class, counting a shared class once.
//!
//! It starts from the program as written and counts each class's uses. Class by class, it then takes the node that
//! adds least to what the rest of the program needs anyway, so the result never costs more than the input.

use egg::Id;
use primfuse_dialects::{Prim, interrupt};
use smallvec::SmallVec;

use super::graph::Graph;

/// How many classes a trial may free. Looking no further keeps extraction linear.
const HORIZON: usize = 32;

/// For each entry of `order`, the node to compute there, if its class is needed and this is its place.
///
/// A class's place is the first entry at which one of its nodes has all its operands placed. Only such nodes are
/// candidates, which rules out cycles.
pub fn choose(graph: &Graph, order: &[Id], roots: &[Id]) -> Vec<Option<Id>> {
    let class_of = |id: Id| usize::from(graph.class(id));
    let mut members = vec![SmallVec::<[Id; 2]>::new(); graph.len()];
    (0..graph.len()).map(Id::from).for_each(|id| members[class_of(id)].push(id));

    let mut places: Vec<Option<usize>> = vec![None; graph.len()];
    let mut solution = Solution { classes: Vec::with_capacity(order.len()), uses: vec![0; order.len()] };
    for (place, &first) in order.iter().enumerate() {
        let candidate = |&node: &Id| {
            let operands = graph.node(node).operands.iter().map(|&operand| places[class_of(operand)]);
            Some(Candidate { node, cost: cost(graph, node), operands: operands.collect::<Option<_>>()? })
        };
        let unplaced = members[class_of(first)].iter().take_while(|_| places[class_of(first)].is_none());
        let candidates: Vec<Candidate> = unplaced.filter_map(candidate).collect();
        if !candidates.is_empty() {
            places[class_of(first)] = Some(place);
        }
        solution.classes.push(candidates);
    }

    let roots: Vec<usize> = roots.iter().filter_map(|&root| places[class_of(root)]).collect();
    solution.adjust(&roots, 1, usize::MAX, &mut Vec::new());
    (0..order.len()).for_each(|place| solution.improve(place));
    let needed = solution.classes.iter().zip(&solution.uses);
    needed.map(|(candidates, &uses)| candidates.first().filter(|_| uses > 0).map(|chosen| chosen.node)).collect()
}

/// The elements that a node touches, times what it costs for each. A view is only index arithmetic.
fn cost(graph: &Graph, id: Id) -> u64 {
    let node = graph.node(id);
    let (elements, each) = match (node.scalar_op(), node.prim()) {
        (Some(op), _) => (graph.elements(id), op.cost()),
        (None, None | Some(Prim::Constant { .. })) => return 0,
        _ if node.is_view() => return 1,
        (_, Some(Prim::Reduce { .. } | Prim::Contract { .. })) => (graph.elements(node.operands[0]), 1),
        _ => (graph.elements(id), 1),
    };
    elements.saturating_mul(2 * u64::from(each)).saturating_add(1)
}

#[derive(Clone)]
struct Candidate {
    node: Id,
    cost: u64,
    /// The places of its operands.
    operands: SmallVec<[usize; 3]>,
}

struct Solution {
    /// The candidates at each place, with the chosen one first.
    classes: Vec<Vec<Candidate>>,
    uses: Vec<isize>,
}

impl Solution {
    /// Adds `change`, 1 or -1, to the uses of `places`, and of the operands of each that comes into or goes out of
    /// use. Returns the cost of those, or `None` if it stopped at `limit` of them. `log` records the changes.
    fn adjust(&mut self, places: &[usize], change: isize, limit: usize, log: &mut Vec<(usize, isize)>) -> Option<u64> {
        let (mut pending, mut cost, mut toggled) = (places.to_vec(), 0u64, 0);
        while let Some(place) = pending.pop() {
            let was_used = self.uses[place] > 0;
            self.uses[place] += change;
            log.push((place, change));
            if was_used != (self.uses[place] > 0) {
                let chosen = &self.classes[place][0];
                cost = cost.saturating_add(chosen.cost);
                toggled += 1;
                if toggled <= limit {
                    pending.extend(&chosen.operands);
                }
            }
        }
        (toggled <= limit).then_some(cost)
    }

    fn undo(&mut self, log: Vec<(usize, isize)>) {
        log.into_iter().for_each(|(place, change)| self.uses[place] -= change);
    }

    fn improve(&mut self, place: usize) {
        interrupt::checkpoint();
        if self.classes[place].len() < 2 {
            return;
        }
        let (candidates, is_used) = (self.classes[place].clone(), self.uses[place] > 0);
        let mut freed = Vec::new();
        if is_used {
            self.adjust(&candidates[0].operands, -1, HORIZON, &mut freed);
        }
        // Of equally cheap nodes, the one with the earliest operands lets the others in a shared chain drop out.
        let score = |&index: &usize| {
            let (Candidate { cost, operands, .. }, mut taken) = (&candidates[index], Vec::new());
            let added = self.adjust(operands, 1, 4 * HORIZON, &mut taken);
            self.undo(taken);
            (added.unwrap_or(u64::MAX).saturating_add(*cost), operands.iter().max().copied())
        };
        let best = (0..candidates.len()).min_by_key(score).unwrap_or(0);
        self.undo(freed);
        self.classes[place].swap(0, best);
        if is_used {
            self.adjust(&candidates[best].operands, 1, usize::MAX, &mut Vec::new());
            self.adjust(&candidates[0].operands, -1, usize::MAX, &mut Vec::new());
        }
    }
}
