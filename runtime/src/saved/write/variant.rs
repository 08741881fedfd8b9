//! From one of the compiler's plans to a variant, in which every tensor is a fixed place in a region.

use std::path::Path;

use primfuse_dialects::plan::{self, Buffer, OpaqueCall, Slot, SlotId};
use primfuse_dialects::{Error, Expr, Location, Plan, Result, Sizes, TensorType};

use super::scratch::{self, Request};
use super::sizes::SizeTable;
use crate::matmul::MatmulCall;
use crate::saved::manifest::{Factor, Launch, Pointer, Product, Region, Step, Task, Variant};

/// Refuses a plan that needs more than generated kernels and matrix products, or that changes its inputs.
pub fn check_standalone(plan: &Plan) -> Result<()> {
    if let Some(opaque) = plan.calls.iter().find(|opaque| MatmulCall::recognize(&opaque.call).is_none()) {
        let refusal = match &*opaque.call.name {
            // Every random op, dropout too, starts by drawing a seed.
            "aten.randint.low" => "cannot export random numbers, which need PyTorch's generator".into(),
            name => format!("cannot export `{name}`: only PyTorch can run it"),
        };
        return Err(Error::unsupported(refusal).at(&opaque.location));
    }
    match plan.inputs.iter().find(|input| input.written) {
        Some(input) => Err(Error::unsupported(format!("cannot export a program that updates `{}`", input.name))),
        None => Ok(()),
    }
}

pub(super) struct Converter<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a mut SizeTable,
    pub locations: &'a mut Vec<String>,
    /// For each of the plan's entries, the position of its kernel in the build.
    pub kernels: &'a [usize],
    /// For each slot, its region and its offset there in bytes. Given for the parameters.
    pub places: Vec<Option<(Region, Expr)>>,
}

impl<'a> Converter<'a> {
    pub(super) fn convert(mut self) -> Result<Variant> {
        let plan = self.plan;
        self.places.resize(plan.slots.len(), None);
        let outputs = self.place_outputs()?;
        let scratch_bytes = self.place_scratch()?;
        let mut steps = Vec::new();
        for step in &plan.steps {
            match *step {
                plan::Step::View { slot, base, offset } => {
                    let bytes = &plan.sizes[offset] * self.buffer(slot)?.ty.dtype.size() as i64;
                    self.places[slot] = self.places[base].clone().map(|(region, start)| (region, start + bytes));
                }
                plan::Step::Launch(ref launch) => steps.push(Step::Launch(self.launch(launch)?)),
                plan::Step::Call(index) => steps.push(Step::Product(self.product(&plan.calls[index])?)),
                plan::Step::Capture { .. } => return Err(Error::unsupported("cannot export a program on two devices")),
                plan::Step::Allocate(_) | plan::Step::Size(_) | plan::Step::Free(_) => {}
            }
        }
        let (guards, bounds) = (self.ids(&plan.binding.guards)?, self.bounds());
        let (bounds, scratch_bytes) = (self.sizes.ids(&bounds)?, self.sizes.id(&scratch_bytes)?);
        Ok(Variant { guards, bounds, outputs, scratch_bytes, steps })
    }

    /// Has steps write straight into the caller's tensors, and returns their shapes.
    fn place_outputs(&mut self) -> Result<Vec<Vec<usize>>> {
        let mut shapes = Vec::new();
        for (position, &slot) in self.plan.outputs.iter().enumerate() {
            let buffer = self.buffer(slot)?;
            let is_view =
                self.plan.steps.iter().any(|step| matches!(*step, plan::Step::View { slot: own, .. } if own == slot));
            if is_view || self.places[slot].is_some() || !is_row_major(&buffer.ty) {
                return Err(Error::invalid(format!("output {position} is not a new row-major tensor")));
            }
            self.places[slot] = Some((Region::Output(position), Expr::ZERO));
            shapes.push(self.ids(&buffer.shape)?);
        }
        Ok(shapes)
    }

    /// Places every other buffer that a step writes, and returns the bytes that they take.
    fn place_scratch(&mut self) -> Result<Expr> {
        let plan = self.plan;
        let mut owners: Vec<SlotId> = (0..plan.slots.len()).collect();
        let (mut first_uses, mut last_uses) = (Vec::new(), vec![None; plan.slots.len()]);
        for (time, step) in plan.steps.iter().enumerate() {
            let used = match *step {
                plan::Step::View { slot, base, .. } => {
                    owners[slot] = owners[base];
                    continue;
                }
                plan::Step::Launch(ref launch) => {
                    launch.tasks.iter().flat_map(|task| &task.pointers).map(|pointer| pointer.slot).collect()
                }
                plan::Step::Call(index) => [&plan.calls[index].operands[..], &plan.calls[index].results].concat(),
                _ => continue,
            };
            for owner in used.into_iter().map(|slot| owners[slot]).filter(|&owner| self.places[owner].is_none()) {
                if last_uses[owner].replace(time).is_none() {
                    first_uses.push((owner, time));
                }
            }
        }
        let request = |&(slot, first): &(SlotId, usize)| {
            let buffer = self.buffer(slot)?;
            let bytes = &plan.sizes[buffer.reach.end] * buffer.ty.dtype.size() as i64;
            Ok(Request { bytes, life: first..=last_uses[slot].unwrap_or(first) })
        };
        let requests = first_uses.iter().map(request).collect::<Result<Vec<_>>>()?;
        let (offsets, total) = scratch::place(&requests, &Sizes { symbols: plan.symbols.clone(), guards: Vec::new() });
        for (&(slot, _), offset) in first_uses.iter().zip(offsets) {
            self.places[slot] = Some((Region::Scratch, offset));
        }
        Ok(total)
    }

    /// What must not be negative for every view to lie inside its tensor, where the compiler could not prove it.
    fn bounds(&self) -> Vec<Expr> {
        let mut slacks = Vec::new();
        for (slot, place) in self.plan.slots.iter().zip(&self.places) {
            if let (Slot::Tensor(buffer @ Buffer { overreaches: true, .. }), Some((region, _))) = (slot, place) {
                slacks.push(self.plan.sizes[buffer.reach.start].clone());
                // Scratch buffers are as long as their views reach.
                slacks.extend(
                    (*region != Region::Scratch).then(|| buffer.ty.numel() - &self.plan.sizes[buffer.reach.end]),
                );
            }
        }
        slacks.retain(|slack| !slack.is_non_negative());
        slacks.sort();
        slacks.dedup();
        slacks
    }

    fn launch(&mut self, launch: &plan::Launch) -> Result<Launch> {
        let (plan, mut tasks) = (self.plan, Vec::new());
        for task in &launch.tasks {
            let pointers = task.pointers.iter().map(|at| self.pointer(at.slot, &plan.sizes[at.offset]));
            let pointers = pointers.collect::<Result<_>>()?;
            let (blocks, sizes) = (self.sizes.id(&plan.sizes[task.blocks])?, self.ids(&task.sizes)?);
            tasks.push(Task { kernel: self.kernels[task.entry], body: task.body, blocks, pointers, sizes });
        }
        let elements = self.sizes.id(&plan.sizes[launch.elements])?;
        Ok(Launch { tasks, elements, location: self.location(&launch.location) })
    }

    fn product(&mut self, opaque: &OpaqueCall) -> Result<Product> {
        let malformed = || Error::invalid(format!("`{}` is not a bare product", opaque.call.name)).at(&opaque.location);
        let (Some(MatmulCall { factors, .. }), &[result]) = (MatmulCall::recognize(&opaque.call), &opaque.results[..])
        else {
            return Err(malformed());
        };
        let [left, right] = factors.map(|position| opaque.operands[position]);
        let (left_type, result_type) = (&self.buffer(left)?.ty, &self.buffer(result)?.ty);
        if !is_row_major(result_type) {
            return Err(malformed());
        }
        let [batch, rows, columns] = self.last_three(&result_type.shape, Expr::ONE)?;
        let [_, _, depth] = self.last_three(&left_type.shape, Expr::ONE)?;
        let [left, right] = [left, right].map(|slot| {
            let layout = self.buffer(slot)?.ty.layout.as_ref().ok_or_else(malformed)?;
            Ok(Factor(self.pointer(slot, &Expr::ZERO)?, self.last_three(&layout.strides, Expr::ZERO)?))
        });
        Ok(Product {
            dtype: left_type.dtype,
            result_dtype: result_type.dtype,
            extents: [batch, rows, columns, depth],
            left: left?,
            right: right?,
            result: self.pointer(result, &Expr::ZERO)?,
        })
    }

    /// The sizes of a batch of matrices, with `absent` for the batch of a single one.
    fn last_three(&mut self, sizes: &[Expr], absent: Expr) -> Result<[usize; 3]> {
        let [a, b, c] = [2, 1, 0].map(|back| self.sizes.id(sizes.iter().rev().nth(back).unwrap_or(&absent)));
        Ok([a?, b?, c?])
    }

    fn pointer(&mut self, slot: SlotId, offset: &Expr) -> Result<Pointer> {
        let (region, start) = self.places[slot].as_ref().ok_or_else(|| Error::invalid("a tensor is not in memory"))?;
        Ok(Pointer(*region, self.sizes.id(&(start + offset))?))
    }

    /// Only the file's own name is kept: its folders say nothing on another machine.
    fn location(&mut self, location: &Location) -> Option<usize> {
        let text = format!("{}:{}", Path::new(&**location.file.as_ref()?).file_name()?.display(), location.line);
        self.locations.iter().position(|known| *known == text).or_else(|| {
            self.locations.push(text);
            Some(self.locations.len() - 1)
        })
    }

    fn ids(&mut self, ids: &[plan::SizeId]) -> Result<Vec<usize>> {
        self.sizes.ids(ids.iter().map(|&id| &self.plan.sizes[id]))
    }

    fn buffer(&self, slot: SlotId) -> Result<&'a Buffer> {
        match &self.plan.slots[slot] {
            Slot::Tensor(buffer) => Ok(buffer),
            _ => Err(Error::unsupported("a saved program takes and returns only tensors")),
        }
    }
}

pub(super) fn is_row_major(ty: &TensorType) -> bool {
    ty.layout == ty.contiguous().layout
}
