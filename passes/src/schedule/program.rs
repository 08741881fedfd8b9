//! Rewrites a program's launches for what its groups become.

use std::sync::Arc;

use indexmap::IndexMap;
use primfuse_dialects::{
    Builder, DType, Error, Expr, Function, FunctionKind, HostOp, Layout, Member, Module, Op, OpKind,
};
use primfuse_dialects::{Prim, Result, Stage, Target, Targets, TensorType, Val, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::alignments::Alignments;
use super::emit::{Callee, emit_tandem};
use super::facts::{self, Facts};
use super::tandem::{self, Placed};
use super::{STORAGE_ALIGNMENT, Scheduling, overlap, stages};

/// Takes the groups of a fused module towards kernels for `targets`, as far as is `wanted`.
///
/// `misaligned_inputs` are the parameters, by position, whose first element is not 16-byte aligned.
/// Unless the program `can_recompile`, it goes without the guards that only serve a CPU's index arithmetic.
pub fn schedule(
    module: &Module,
    targets: &Targets,
    misaligned_inputs: &[usize],
    wanted: Scheduling,
    can_recompile: bool,
) -> Result<Module> {
    let setting = Setting { targets, misaligned_inputs, can_recompile };
    match wanted {
        Scheduling::Only(_) => advance(module, wanted, setting),
        // A tandem is made of the jobs that several groups have been split into.
        _ if tandem::may_pay(module, targets) => {
            overlap(advance(&until_split(module, setting)?, wanted, setting)?, targets)
        }
        _ => overlap(advance(module, wanted, setting)?, targets),
    }
}

/// What [`schedule`] is told, and each of its stages needs.
#[derive(Clone, Copy)]
struct Setting<'a> {
    targets: &'a Targets,
    misaligned_inputs: &'a [usize],
    can_recompile: bool,
}

fn until_split(module: &Module, setting: Setting) -> Result<Module> {
    advance(&advance(module, Scheduling::Only(Stage::Online), setting)?, Scheduling::Only(Stage::Split), setting)
}

/// The estimated cycles by which tandems would speed a fused `module` up.
pub(crate) fn cycles_saved_by_tandems(module: &Module, targets: &Targets) -> Result<f64> {
    if !tandem::may_pay(module, targets) {
        return Ok(0.0);
    }
    let split = until_split(module, Setting { targets, misaligned_inputs: &[], can_recompile: true })?;
    let (program, builder) = (split.main()?, Builder::new(split.main()?));
    let tandems = tandem::find(program, &by_name(&split), &builder, targets, &Alignments::new(program, &[]), true);
    Ok(tandems.iter().map(|placed| placed.saved_cycles).sum())
}

fn by_name(module: &Module) -> FxHashMap<&str, &Function> {
    module.functions.iter().map(|function| (&*function.name, function)).collect()
}

fn advance(module: &Module, wanted: Scheduling, setting: Setting) -> Result<Module> {
    let Setting { targets, misaligned_inputs, can_recompile } = setting;
    let program = module.main()?;
    let (builder, trials) = (Builder::new(program), Builder::new(program));
    let (functions, alignments) = (by_name(module), Alignments::new(program, misaligned_inputs));
    let may_join = wanted.includes(Stage::Mapped) && tandem::may_pay(module, targets);
    let tandems = if may_join {
        tandem::find(program, &functions, &trials, targets, &alignments, can_recompile)
    } else {
        Vec::new()
    };
    let replaced = FxHashSet::from_iter(tandems.iter().flat_map(|placed| placed.places.iter().copied()));
    let mut due: FxHashMap<usize, Vec<&Placed>> = FxHashMap::default();
    for placed in tandems.iter().filter(|_| wanted == Scheduling::ToKernels) {
        due.entry(placed.places.last().map_or(0, |place| place.0)).or_default().push(placed);
    }
    let mut scheduler = Scheduler {
        functions,
        targets,
        wanted,
        can_recompile,
        builder: &builder,
        values: builder.copy_params(program).into_iter().collect(),
        alignments,
        schedules: FxHashMap::default(),
        made: IndexMap::new(),
        names: FxHashSet::default(),
    };
    for (position, op) in program.body.ops.iter().enumerate() {
        builder.set_location(&op.location);
        let mut tandems = due.remove(&position).into_iter().flatten();
        let done = tandems.try_for_each(|placed| scheduler.launch_tandem(placed));
        done.and_then(|()| scheduler.visit(program, op, &|member| replaced.contains(&(position, member))))
            .map_err(|error| error.at(&op.location))?;
    }
    let results: Vec<Val> = program.body.results.iter().map(|result| scheduler.values[result]).collect();
    let mut scheduled = builder.finish(&results)?;
    if !tandems.is_empty() {
        scheduled.remove_dead_ops();
    }
    Ok(Module { functions: [scheduled].into_iter().chain(scheduler.made.into_values()).collect() })
}

/// The functions that one group runs as, in order. Buffers past the group's own are its scratch.
struct Schedule {
    parts: Vec<Part>,
    scratch: Vec<(DType, Expr)>,
}

struct Part {
    function: Arc<str>,
    buffers: Vec<usize>,
    sizes: Vec<Expr>,
    /// A kernel's threads and cluster. Parts of equal shape may share a launch.
    shape: (usize, usize),
}

/// The members of a launch that run one group.
#[derive(Default)]
struct Family {
    sizes: Vec<Vec<Expr>>,
    operands: Vec<Vec<Value>>,
}

/// The part's position, its shape, and a number that keeps a launch to itself.
type LaunchKey = (usize, (usize, usize), usize);

type ScheduleKey<'m> = (&'m str, &'m Target, Vec<Vec<Expr>>, Vec<i64>, u64, Scheduling);

struct Scheduler<'m, 'b> {
    functions: FxHashMap<&'m str, &'m Function>,
    targets: &'m Targets,
    wanted: Scheduling,
    can_recompile: bool,
    builder: &'b Builder,
    values: FxHashMap<Value, Val<'b>>,
    alignments: Alignments,
    schedules: FxHashMap<ScheduleKey<'m>, Arc<Schedule>>,
    /// The new groups or kernels, by their text.
    made: IndexMap<String, Function>,
    names: FxHashSet<Arc<str>>,
}

impl<'m, 'b> Scheduler<'m, 'b> {
    fn visit(&mut self, program: &'m Function, op: &'m Op, is_in_tandem: &dyn Fn(usize) -> bool) -> Result<()> {
        match &op.kind {
            OpKind::Host(HostOp::Launch { members }) => return self.launch(members, &op.operands, is_in_tandem),
            OpKind::Aten(_) | OpKind::Host(_) | OpKind::Prim(Prim::AsStrided | Prim::Size { .. }) => {}
            other => return Err(Error::invalid(format!("`{}` must be fused before scheduling", other.name()))),
        }
        let operands: Vec<Val> = op.operands.iter().map(|operand| self.values[operand]).collect();
        let types = op.results.iter().map(|&result| program.ty(result).clone()).collect();
        self.values.extend(op.results.iter().copied().zip(self.builder.op_with(
            op.kind.clone(),
            &operands,
            types,
            Vec::new(),
        )));
        Ok(())
    }

    fn launch(
        &mut self,
        members: &'m [Member],
        mut operands: &[Value],
        is_in_tandem: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let device = self.values[&operands[0]].device();
        let target = self.targets.of(device);
        let mut families: IndexMap<(&str, Scheduling), Family> = IndexMap::new();
        for (number, member) in members.iter().enumerate() {
            let own;
            (own, operands) = operands.split_at(self.functions[&*member.function].body.params.len());
            let wanted = match self.wanted {
                _ if !is_in_tandem(number) => self.wanted,
                Scheduling::ToKernels => continue,
                Scheduling::Only(_) => Scheduling::Only(Stage::Split),
            };
            let family = families.entry((&member.function, wanted)).or_default();
            family.sizes.push(member.sizes.clone());
            family.operands.push(own.to_vec());
        }

        let mut launches: IndexMap<LaunchKey, (Vec<Member>, Vec<Val>)> = IndexMap::new();
        let work: Vec<(i64, f64)> =
            families.iter().map(|((name, _), family)| self.reduced_work(self.functions[name], family)).collect();
        for (((name, wanted), family), &(length, own)) in families.into_iter().zip(&work) {
            // Sums of another length get blocks of another shape, and so a launch of their own.
            let alike = work.iter().filter(|other| other.0 == length).map(|other| other.1);
            let launch_factor = if own > 0.0 { alike.sum::<f64>() / own } else { 1.0 };
            let function = self.functions[name];
            let schedule = self.schedule_of(function, &family, target, launch_factor, wanted)?;
            let mut buffers: Vec<Vec<Val>> =
                family.operands.iter().map(|own| own.iter().map(|operand| self.values[operand]).collect()).collect();
            for (dtype, elements) in &schedule.scratch {
                let elements = family.sizes.iter().map(|sizes| facts::bind(elements, function, sizes)).collect();
                buffers
                    .iter_mut()
                    .zip(self.allocate_together(TensorType::new(*dtype, [], device), elements))
                    .for_each(|(own, part)| own.push(part));
            }
            for (position, part) in schedule.parts.iter().enumerate() {
                for (sizes, buffers) in family.sizes.iter().zip(&buffers) {
                    // A packed launch cannot hold clusters.
                    let alone = if part.shape.1 > 1 { launches.len() + 1 } else { 0 };
                    let (members, operands) = launches.entry((position, part.shape, alone)).or_default();
                    let further = part.sizes.iter().map(|size| facts::bind(size, function, sizes));
                    let sizes = sizes.iter().cloned().chain(further).collect();
                    members.push(Member { function: part.function.clone(), sizes });
                    operands.extend(part.buffers.iter().map(|&buffer| buffers[buffer]));
                }
            }
        }
        launches.sort_by(|left, _, right, _| left.0.cmp(&right.0));
        launches
            .into_values()
            .for_each(|(members, operands)| self.builder.effect(HostOp::Launch { members }, &operands));
        Ok(())
    }

    fn launch_tandem(&mut self, Placed { tandem, operands, .. }: &Placed) -> Result<()> {
        let stems = Vec::from_iter(tandem.legs.iter().map(|leg| stem(&leg.function.name)));
        let (function, buffers) = emit_tandem(&tandem.header(&stems, self.builder.location()), tandem)?;
        let sizes = Vec::from_iter(tandem.batch.iter().map(|batch| batch.guarded_size(self.builder)));
        let members = vec![Member { function: self.intern_kernel(function), sizes }];
        let operands = Vec::from_iter(buffers.iter().map(|&buffer| self.values[&operands[buffer]]));
        self.builder.effect(HostOp::Launch { members }, &operands);
        Ok(())
    }

    /// The expected length of the longest rows of a family of reductions, and the elements of all.
    fn reduced_work(&self, function: &Function, family: &Family) -> (i64, f64) {
        let FunctionKind::Group { parallel, reduced, .. } = &function.kind else { return (0, 0.0) };
        let of_members = |size: Expr| {
            family.sizes.iter().map(move |sizes| self.builder.sizes().hint(&facts::bind(&size, function, sizes)))
        };
        let all = of_members(Expr::product(parallel) * Expr::product(reduced)).map(|elements| elements as f64);
        (of_members(Expr::product(reduced)).max().unwrap_or(0), if reduced.is_empty() { 0.0 } else { all.sum() })
    }

    /// Aligned parts of one allocation, with these numbers of elements.
    fn allocate_together(&self, ty: TensorType, parts: Vec<Expr>) -> Vec<Val<'b>> {
        let mut end = Expr::ZERO;
        let mut place = |elements: &Expr| {
            let next = &end + elements.ceil_div(STORAGE_ALIGNMENT) * STORAGE_ALIGNMENT;
            Layout { strides: vec![Expr::ONE], offset: std::mem::replace(&mut end, next) }
        };
        let layouts: Vec<Layout> = parts.iter().map(&mut place).collect();
        let whole = self.builder.op(HostOp::Alloc, &[], TensorType { shape: vec![end], ..ty }.contiguous());
        parts.into_iter().zip(layouts).map(|(elements, layout)| whole.as_strided(&[elements], layout)).collect()
    }

    fn schedule_of(
        &mut self,
        function: &'m Function,
        family: &Family,
        target: &'m Target,
        launch_factor: f64,
        wanted: Scheduling,
    ) -> Result<Arc<Schedule>> {
        let alignment =
            |buffer: usize| family.operands.iter().map(|own| self.alignments.of(own[buffer])).min().unwrap_or(1);
        let alignments: Vec<i64> = (0..function.body.params.len()).map(alignment).collect();
        let key = (&*function.name, target, family.sizes.clone(), alignments.clone(), launch_factor.to_bits(), wanted);
        if let Some(schedule) = self.schedules.get(&key) {
            return Ok(schedule.clone());
        }
        let mut facts = Facts::new(&function.sizes, &family.sizes, self.builder, target, alignments);
        (facts.launch_factor, facts.can_recompile) = (launch_factor, self.can_recompile);
        let advanced = stages::advance(function, &facts, wanted)?;
        let mut part = |Callee { function, buffers, sizes }| match function.kind {
            FunctionKind::Kernel { threads, cluster, .. } => {
                Part { function: self.intern_kernel(function), buffers, sizes, shape: (threads, cluster) }
            }
            _ => Part { function: self.intern_group(function), buffers, sizes, shape: (1, 1) },
        };
        let parts = advanced.functions.into_iter().map(&mut part).collect();
        let schedule = Arc::new(Schedule { parts, scratch: advanced.scratch });
        self.schedules.insert(key, schedule.clone());
        Ok(schedule)
    }

    /// The groups that come from `@f` are `@f`, `@f.1` and so on. Those of different origin stay apart, since the
    /// members of a launch that run one group are scheduled together.
    fn intern_group(&mut self, mut group: Function) -> Arc<str> {
        let (text, stem) = (group.to_string(), stem(&group.name).to_owned());
        if self.names.contains(&group.name) {
            let is_free = |name: &String| !self.names.contains(&**name) && !self.functions.contains_key(&**name);
            let mut names = (self.made.len()..).map(|number| format!("{stem}.{number}"));
            group.name = names.find(is_free).unwrap_or_default().into();
        }
        self.intern(text, group)
    }

    fn intern_kernel(&mut self, mut kernel: Function) -> Arc<str> {
        // Hints must not tell kernels apart, here or in a cache.
        kernel.sizes.symbols.iter_mut().for_each(|(symbol, hint)| *hint = symbol.min.unwrap_or(0));
        let name: Arc<str> = stem(&std::mem::replace(&mut kernel.name, "".into())).into();
        let name = if self.names.contains(&name) { format!("{name}_k{}", self.made.len()).into() } else { name };
        self.intern(kernel.to_string(), Function { name, ..kernel })
    }

    fn intern(&mut self, text: String, function: Function) -> Arc<str> {
        let name = &self.made.entry(text).or_insert(function).name;
        self.names.insert(name.clone());
        name.clone()
    }
}

fn stem(name: &str) -> &str {
    name.rsplit_once('.').filter(|(_, number)| number.parse::<usize>().is_ok()).map_or(name, |(stem, _)| stem)
}
