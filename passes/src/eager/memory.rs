//! Storages, the views of each, and updates in place.
//!
//! A storage holds the current value of the tensor that owns it. A view is a path of lenses from that owner, so it
//! is read through each in turn, and written back through them in reverse. Nothing reaches real memory until it is
//! returned or given to an opaque op.

use std::sync::Arc;

use primfuse_dialects::{
    Attr, Builder, Call, DType, Expr, Layout, Location, Result, TensorType, Type, Val, Value, ensure,
};
use rustc_hash::FxHashMap;

use super::lens::Lens;
use super::{Context, SizeQueries, layout};

#[derive(Default)]
pub(super) struct Memory {
    storages: Vec<Storage>,
    tensors: Vec<Entry>,
    /// The handles that an op such as `t_` has pointed at another view.
    rebound: FxHashMap<usize, usize>,
}

struct Storage {
    owner: usize,
    contents: Value,
    /// The contents in memory, if they are there.
    stored: Option<Value>,
    /// The parameter, if this is an input's storage.
    input: Option<Value>,
    /// Where it was made or last written.
    location: Location,
}

#[derive(Clone)]
struct Entry {
    storage: usize,
    ty: Arc<TensorType>,
    parent: Option<(usize, Lens)>,
    /// The storage's contents when this view was last read, and what was read.
    cached: Option<(Value, Value)>,
    signs: Signs,
}

/// How a view's elements differ from what memory holds. Eager keeps each as a bit of the tensor.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Signs {
    pub is_conjugated: bool,
    pub is_negated: bool,
}

/// A tensor as eager sees it: a view of a storage that may be updated.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'b> {
    pub context: &'b Context,
    id: usize,
}

impl Context {
    /// The tensor that an argument made by [`Tensor::as_argument`] stands for.
    pub fn tensor(&self, id: usize) -> Tensor<'_> {
        Tensor { context: self, id }
    }

    /// A tensor in a storage of its own, which holds `contents`.
    pub fn fresh(&self, contents: Val, layout: Layout) -> Tensor<'_> {
        self.new_storage(contents, contents.tensor().with_layout(layout), None, None)
    }

    /// A tensor whose storage is that of `val`, which is in memory.
    pub fn stored(&self, val: Val) -> Tensor<'_> {
        self.new_storage(val, (*val.tensor()).clone(), Some(val.value), None)
    }

    pub fn input(&self, param: Val) -> Tensor<'_> {
        self.new_storage(param, (*param.tensor()).clone(), Some(param.value), Some(param.value))
    }

    /// Makes the updates of inputs visible to the caller, writing no more than the parts that changed.
    pub fn write_back_inputs(&self) {
        let inputs = |storage: &Storage| Some((storage.owner, storage.input?, storage.contents));
        let inputs: Vec<_> = self.memory.borrow().storages.iter().filter_map(inputs).collect();
        for (id, old, new) in inputs.into_iter().filter(|(_, old, new)| old != new) {
            let target = self.tensor(id);
            self.builder.set_location(&target.with_storage(|storage| storage.location.clone()));
            self.write_back(target, old, new);
        }
    }

    fn new_storage(&self, contents: Val, ty: TensorType, stored: Option<Value>, input: Option<Value>) -> Tensor<'_> {
        let mut memory = self.memory.borrow_mut();
        let (storage, owner) = (memory.storages.len(), memory.tensors.len());
        let location = self.builder.location();
        memory.storages.push(Storage { owner, contents: contents.value, stored, input, location });
        memory.tensors.push(Entry { storage, ty: ty.into(), parent: None, cached: None, signs: Signs::default() });
        self.tensor(owner)
    }
}

impl<'b> Tensor<'b> {
    pub fn builder(self) -> &'b Builder {
        &self.context.builder
    }

    /// The type, with eager's layout.
    pub fn ty(self) -> Arc<TensorType> {
        self.context.memory.borrow().tensors[self.id].ty.clone()
    }

    pub fn shape(self) -> Vec<Expr> {
        self.ty().shape.clone()
    }

    pub fn rank(self) -> usize {
        self.ty().rank()
    }

    pub fn layout(self) -> Layout {
        let ty = self.ty();
        ty.layout.clone().unwrap_or_else(|| Layout::contiguous(&ty.shape))
    }

    /// The tensor that owns the storage.
    pub fn owner(self) -> Self {
        Self { id: self.with_storage(|storage| storage.owner), ..self }
    }

    /// The current value.
    pub fn read(self) -> Val<'b> {
        let contents = self.with_storage(|storage| storage.contents);
        let (tensors, mut path, mut id) = (&mut self.context.memory.borrow_mut().tensors, Vec::new(), self.id);
        let mut val = self.builder().val(loop {
            match (&tensors[id].parent, tensors[id].cached) {
                (None, _) => break contents,
                (_, Some((source, value))) if source == contents => break value,
                (Some((parent, lens)), _) => path.push((std::mem::replace(&mut id, *parent), lens.clone())),
            }
        });
        for (id, lens) in path.into_iter().rev() {
            let shape = &tensors[id].ty.shape;
            val = self
                .context
                .latest_patch(val, &lens, shape)
                .map_or_else(|| lens.read(val, shape), |[_, written]| written);
            tensors[id].cached = Some((contents, val.value));
        }
        val
    }

    /// Replaces the elements with `value`, broadcast, for this tensor and all that share its storage.
    pub fn write(self, value: Val<'b>) -> Result<()> {
        let ty = self.ty();
        ensure!(value.dtype() == ty.dtype, "a tensor of {} cannot be updated with {}", ty.dtype, value.dtype());
        ensure!(value.rank() <= ty.rank(), "a tensor of shape {:?} cannot hold {:?}", ty.shape, value.shape());
        let (mut target, mut update) = (self, value.transfer(ty.device).expand(&ty.shape));
        while let Some((id, lens)) = target.entry().parent {
            target = Self { id, ..self };
            update = self.context.patched(target.read(), lens, update)?;
        }
        self.builder().take_error()?;
        if let Some(param) = self.input() {
            self.context.note_updated_input(self.builder().val(param));
        }
        let location = self.builder().location();
        self.with_storage(|storage| {
            (storage.contents, storage.stored, storage.location) = (update.value, None, location)
        });
        Ok(())
    }

    /// A copy in a storage of its own, with the dimensions nested as they are here.
    pub fn cloned(self) -> Self {
        let order = layout::storage_order(self.builder(), &self.ty());
        self.context.fresh(self.read(), Layout::in_order(&self.shape(), &order))
    }

    /// The current value in memory that prims can read, with eager's strides where that takes no copy.
    pub fn in_memory(self) -> Val<'b> {
        if self.is_reinterpreted() { self.cloned().in_memory() } else { self.for_host() }
    }

    /// As [`in_memory`](Self::in_memory), for a library op. That keeps nothing, so the memory may be updated later.
    pub fn for_library(self) -> Val<'b> {
        if self.is_reinterpreted() {
            return self.in_memory();
        }
        self.within(self.stored(|contents| self.context.for_memory(contents)))
    }

    /// The very view that eager would give an opaque op.
    pub fn for_host(self) -> Val<'b> {
        let (owner, size) = (self.owner().ty(), self.ty().dtype.size() as i64);
        // Storing the owner drops its offset, which may leave wider elements askew.
        let is_askew = || !self.builder().equal(&owner.offset_in(DType::U8).modulo(size), &Expr::ZERO);
        let is_moved = self.with_storage(|storage| storage.stored != Some(storage.contents));
        if self.is_reinterpreted() && (self.context.standalone || is_moved && is_askew()) {
            return self.cloned().for_host();
        }
        self.with_signs(self.within(self.stored(|contents| contents)))
    }

    /// The current value of the storage's owner, in memory. If it is not there yet, it is stored in this `form`.
    fn stored(self, form: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
        let (builder, owner) = (self.builder(), self.owner());
        let stored = self.with_storage(|storage| storage.stored).unwrap_or_else(|| {
            let here = builder.location();
            builder.set_location(&self.with_storage(|storage| storage.location.clone()));
            let stored = form(owner.read()).materialize(&owner.layout().strides).value;
            builder.set_location(&here);
            self.with_storage(|storage| *storage.stored.insert(stored))
        });
        builder.val(stored)
    }

    /// What the caller receives.
    pub fn result(self) -> Val<'b> {
        let is_copied = self.context.standalone && self.is_reinterpreted();
        if is_copied || self.input().is_none() { self.for_host() } else { self.with_signs(self.returned()) }
    }

    /// `memory` with this view's [`Signs`], which only the host can give it.
    fn with_signs(self, memory: Val<'b>) -> Val<'b> {
        let Signs { is_conjugated, is_negated } = self.signs();
        let views = [is_conjugated.then_some("aten._conj.default"), is_negated.then_some("aten._neg_view.default")];
        views.into_iter().flatten().fold(memory, |base, name| {
            self.builder().op(Call::new(name, vec![Attr::Operand(0)], Vec::new()), &[base], Type::Object)
        })
    }

    /// The memory that the caller will find this view in. An input stays where it is.
    pub(super) fn returned(self) -> Val<'b> {
        self.within(self.input().map_or_else(|| self.stored(|contents| contents), |param| self.builder().val(param)))
    }

    /// The parameter, if this is a view of an input.
    pub fn input(self) -> Option<Value> {
        self.with_storage(|storage| storage.input)
    }

    /// Equal for all the views of one storage.
    pub fn storage_id(self) -> usize {
        self.context.memory.borrow().tensors[self.id].storage
    }

    pub fn signs(self) -> Signs {
        self.context.memory.borrow().tensors[self.id].signs
    }

    /// Whether it has either of the [`Signs`].
    pub fn is_lazy(self) -> bool {
        self.signs() != Signs::default()
    }

    /// Whether its elements are other than those of its storage.
    pub fn is_reinterpreted(self) -> bool {
        self.ty().dtype != self.owner().ty().dtype || self.is_lazy()
    }

    /// The argument that stands for this tensor in a call.
    pub fn as_argument(self) -> Attr {
        Attr::Operand(self.id)
    }

    /// Makes this handle stand for `view` from now on.
    pub fn rebind(self, view: Self) {
        if view.id > self.id {
            self.context.memory.borrow_mut().rebound.insert(self.id, view.id);
        }
    }

    /// The view that this handle now stands for.
    pub fn current(mut self) -> Self {
        while let Some(&id) = self.context.memory.borrow().rebound.get(&self.id) {
            self.id = id;
        }
        self
    }

    /// This new tensor with `strides`, unless they would make its elements overlap.
    pub fn laid_out(self, strides: &[Expr]) -> Self {
        let ty = self.ty();
        let overlaps = strides.iter().zip(&ty.shape).any(|(stride, extent)| *stride == 0 && *extent != 1);
        if layout::strides(&ty) == strides || (overlaps && ty.numel() != 0) {
            return self;
        }
        let layout = Layout { strides: strides.to_vec(), offset: Expr::ZERO };
        self.context.new_storage(self.read(), ty.with_layout(layout), None, None)
    }

    /// This view, with `strides` wherever they cannot change which elements it holds.
    pub fn with_idle_strides(self, strides: &[Expr]) -> Self {
        let (ty, mut layout) = (self.ty(), self.layout());
        for (dim, stride) in strides.iter().enumerate().filter(|(dim, _)| ty.shape[*dim] == 1 || ty.numel() == 0) {
            layout.strides[dim] = stride.clone();
        }
        if ty.layout.as_ref() == Some(&layout) { self } else { self.child(Lens::Reshape, ty.with_layout(layout)) }
    }

    pub(super) fn view(self, lens: Lens, shape: Vec<Expr>) -> Self {
        let ty = self.ty();
        let dtype = lens.dtype(ty.dtype);
        match lens.layout(self.builder(), &ty, &shape) {
            Some(layout) => self.child(lens, TensorType::new(dtype, shape, ty.device).with_layout(layout)),
            None => self.context.fresh(lens.read(self.read(), &shape), Layout::contiguous(&shape)),
        }
    }

    fn child(self, lens: Lens, ty: TensorType) -> Self {
        let tensors = &mut self.context.memory.borrow_mut().tensors;
        let Entry { storage, mut signs, .. } = tensors[self.id];
        signs.is_conjugated ^= matches!(lens, Lens::Conjugate);
        signs.is_negated ^= matches!(lens, Lens::Negate);
        // A write passes every lens of its path, so a chain of views and updates needs the path kept short.
        let shortcut = tensors[self.id].parent.as_ref().and_then(|(parent, first)| Some((*parent, first.then(&lens)?)));
        tensors.push(Entry { storage, ty: ty.into(), parent: shortcut.or(Some((self.id, lens))), cached: None, signs });
        Self { id: tensors.len() - 1, ..self }
    }

    /// This view of `memory`, which is laid out as the storage's owner.
    fn within(self, memory: Val<'b>) -> Val<'b> {
        let (ty, Layout { strides, offset }) = (self.ty(), self.layout());
        let moved_bytes = memory.tensor().offset_in(DType::U8) - self.owner().ty().offset_in(DType::U8);
        let offset = offset + moved_bytes.floor_div(ty.dtype.size() as i64);
        memory.viewed_as(ty.with_layout(Layout { strides, offset }))
    }

    fn entry(self) -> Entry {
        self.context.memory.borrow().tensors[self.id].clone()
    }

    fn with_storage<T>(self, access: impl FnOnce(&mut Storage) -> T) -> T {
        let mut memory = self.context.memory.borrow_mut();
        let storage = memory.tensors[self.id].storage;
        access(&mut memory.storages[storage])
    }
}
