//! Values that an earlier job leaves in scratch memory, in an order that suits the job which needs them.

use indexmap::IndexMap;
use primfuse_dialects::{Expr, Layout};

use super::facts::Facts;
use super::job::Job;
use super::split::Scratch;
use crate::group::{Copier, Group, NodeId, Write};

/// Nodes that move along no other `axes` than these, which are outermost first.
pub(super) struct Hoisted {
    pub axes: Vec<usize>,
    pub nodes: Vec<NodeId>,
}

/// A job for each of `hoisted`, and the rest of `job`, which reads what they write.
pub(super) fn hoist(job: Job, hoisted: &[Hoisted], facts: &Facts, scratch: &mut Scratch) -> (Vec<Job>, Job) {
    if hoisted.is_empty() {
        return (Vec::new(), job);
    }
    let (group, positions) = (&job.group, job.group.positions());
    let mut rest = Group::new(group.parallel_axes(), group.reduced_axes());
    let mut copier = Copier::new(group, &positions);
    let earlier = |Hoisted { axes, nodes }: &Hoisted| {
        let mut own = Group::new(&group.extents(axes), &[]);
        let (size, strides) = (own.rows(), Layout::contiguous(&own.axes).strides);
        let mut places = vec![Expr::ZERO; positions.len()];
        axes.iter().zip(own.positions()).for_each(|(&axis, place)| places[axis] = place);
        let values = Copier::new(group, &places).copy(&mut own, nodes, &mut |_, _, _| None);
        let [written, read] = [&places, &positions]
            .map(|at| Expr::dot(&Vec::from_iter(axes.iter().map(|&axis| at[axis].clone())), &strides));

        // Values of one dtype share a buffer, and so a register.
        let mut by_dtype: IndexMap<_, Vec<_>> = IndexMap::new();
        nodes
            .iter()
            .zip(values)
            .for_each(|(&id, value)| by_dtype.entry(group.nodes[id].dtype).or_default().push((id, value)));
        for (dtype, members) in by_dtype {
            let buffer = scratch.add(dtype, &size * members.len() as i64);
            for (number, (id, value)) in (0..).zip(members) {
                own.writes.push(Write::new(buffer, &written + &size * number, value, false));
                copier.copies[id] = Some(rest.read(buffer, &read + &size * number, dtype));
            }
        }
        Job::new(own.normalized(&|size| facts.hint(size)).coalesced())
    };
    let earlier = hoisted.iter().map(earlier).collect();
    copier.copy_writes(&mut rest, &mut |_, _, _| None);
    (earlier, Job::new(rest.pruned().coalesced()))
}
