//! The kernel of a tandem. A block does the blocks of each leg's mapping in a loop, and waits before the next leg.

use indexmap::IndexMap;
use primfuse_dialects::{Builder, DType, Expr, Function, KernelOp, Result, Space, Type, Val};

use super::memory::{Pointer, shared_array};
use super::{Emitter, finish, under};
use crate::group::Sites;
use crate::schedule::mapping::Counter;
use crate::schedule::tandem::Tandem;

/// The kernel, and the buffer that each of its parameters takes.
pub(crate) fn emit_tandem(header: &Function, tandem: &Tandem) -> Result<(Function, Vec<usize>)> {
    let builder = Builder::new(header);
    builder.set_location(&header.location);
    let mut pointers: IndexMap<usize, Pointer> = IndexMap::new();
    for leg in &tandem.legs {
        for access in leg.job.group.accesses(&|_| 1) {
            pointers.entry(leg.buffers[access.buffer]).or_insert_with_key(|buffer| {
                let val = match tandem.on_chip.get(buffer) {
                    Some(&(dtype, elements)) => shared_array(&builder, dtype, elements),
                    None => builder.param("", Type::Pointer(access.dtype, Space::Global)),
                };
                Pointer { val, alignment: leg.facts.alignment(access.buffer), origin: Expr::ZERO }
            });
        }
    }
    let is_narrow = tandem.legs.iter().all(|leg| leg.facts.is_gpu() && leg.facts.index_dtype(&leg.job) == DType::I32);
    let [block, thread] = [KernelOp::BlockId, KernelOp::ThreadId]
        .map(|id| builder.op(id, &[], Type::scalar(if is_narrow { DType::I32 } else { DType::I64 })));
    let mut counters = [None; Counter::ALL.len()];
    counters[Counter::Slab as usize] = Some(block / tandem.slices);
    counters[Counter::Slice as usize] = Some(block % tandem.slices);
    (counters[Counter::Block as usize], counters[Counter::Thread as usize]) = (Some(block), Some(thread));
    for (number, leg) in tandem.legs.iter().enumerate() {
        let definitions = leg.function.definitions();
        let sites = Sites { definitions: &definitions, otherwise: &leg.function.location };
        let own = leg.buffers.iter().enumerate().filter_map(|(own, buffer)| Some((own, pointers.get(buffer)?.clone())));
        let mut emitter = Emitter::new(&builder, &leg.job, &leg.mapping, sites, &leg.facts, own.collect(), counters);
        if number > 0 && emitter.is_gpu {
            emitter.barrier(false);
        }
        emitter.all_blocks(leg.threads(), thread, tandem.threads);
    }
    let buffers = pointers.into_keys().filter(|buffer| !tandem.on_chip.contains_key(buffer)).collect();
    Ok((finish(&builder)?, buffers))
}

impl<'b> Emitter<'_, 'b> {
    /// Does the work of `all` the mapping's threads with so many `threads`, of which this is one.
    fn all_blocks(&mut self, all: i64, thread: Val<'b>, threads: i64) {
        let (builder, each) = (self.builder, self.mapping.threads as i64);
        let trips = self.scalar_index(&Expr::from(all).ceil_div(threads));
        let body = builder.region(vec![trips.ty()], |trip| {
            let number = trip[0] * threads + thread;
            let own = if each == threads { [trip[0], thread] } else { [number / each, number % each] };
            for (counter, value) in [Counter::Block, Counter::Thread].into_iter().zip(own) {
                self.counters.borrow_mut()[counter as usize] = Some(value);
            }
            under(builder, (all % threads != 0).then(|| number.lt(all)), || self.one_block());
            // The next trip reuses this one's shared memory.
            if self.mapping.has_barriers() && all > threads {
                self.barrier(false);
            }
            Vec::new()
        });
        builder.op_with(KernelOp::For, &[trips], Vec::new(), vec![body]);
    }
}
