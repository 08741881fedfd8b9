//! The graphs of one function together: repeated layers folded, and where the time goes.

use std::collections::HashMap;
use std::hash::Hash;

use super::Report;
use super::graph::{Node, Work, line};

/// Everything that is known of one function. It prints as text, and [`Account::page`] draws it.
pub struct Account<'r> {
    /// One for each program.
    pub sections: Vec<Section<'r>>,
    /// What the user may want to change outside the graphs, such as a graph break.
    pub findings: Vec<String>,
    /// Present if the function was measured.
    pub profile: Option<Profile>,
}

/// One program of an [`Account`].
pub struct Section<'r> {
    /// Empty if it is the only one.
    pub title: String,
    /// What became of it.
    pub report: &'r Report,
    /// The path of the module that each FX node came from.
    pub modules: HashMap<String, String>,
}

/// The measurements of one typical call.
#[derive(Clone)]
pub struct Profile {
    /// What it takes with no profiler.
    pub seconds: f64,
    /// The bytes a second that a plain copy moves, which sets each step's floor.
    pub bandwidth: f64,
    /// What its device was busy with.
    pub events: Vec<Event>,
}

/// A time during which the device worked on one step.
#[derive(Clone, Copy)]
pub struct Event {
    /// A position in [`Account::sections`].
    pub section: usize,
    /// Counts that program's launches and opaque ops.
    pub step: usize,
    /// From the call's first event.
    pub start: f64,
    /// How long it lasted.
    pub seconds: f64,
    /// The share of one run of the step that this is, since a library may launch several kernels.
    pub runs: f64,
}

/// Steps that do the same, at the same line, in different layers.
pub(super) struct Entry<'r> {
    pub first: &'r Node,
    /// The position of the first.
    pub position: usize,
    pub count: usize,
    /// With a `*` for each number that the steps differ in.
    pub module: String,
    pub seconds: f64,
    runs: f64,
}

impl Entry<'_> {
    pub fn title(&self) -> String {
        self.first.title() + &times(self.count)
    }
}

/// A row of the table of where the time goes.
pub(super) struct Share {
    pub of_call: String,
    pub time: String,
    pub of_floor: String,
    pub what: String,
    pub place: String,
}

impl<'r> Account<'r> {
    /// The events of the steps that compute. The calls of bodies only contain others.
    pub(super) fn events(&self) -> impl Iterator<Item = (&Event, &'r Node)> {
        let events = self.profile.iter().flat_map(|profile| &profile.events);
        let located =
            events.filter_map(|event| Some((event, self.sections.get(event.section)?.report.nodes.get(event.step)?)));
        located.filter(|(_, node)| !matches!(node.work, Work::Bodies { .. }))
    }

    pub(super) fn entries(&self, section: usize) -> Vec<Entry<'r>> {
        let Section { report, modules, .. } = &self.sections[section];
        let mut spent = vec![(0.0, 0.0); report.nodes.len()];
        for (event, _) in self.events().filter(|(event, _)| event.section == section) {
            spent[event.step] = (spent[event.step].0 + event.seconds, spent[event.step].1 + event.runs);
        }
        let module =
            |node: &Node| node.location.node.as_deref().and_then(|name| modules.get(name)).map_or("", |own| own);
        let keyed = report.nodes.iter().enumerate().map(|(position, node)| {
            ((node.title(), &node.shapes, line(&node.location), without_numbers(module(node))), position)
        });
        let entry = |(_, members): (_, Vec<usize>)| {
            let first = &report.nodes[members[0]];
            let paths: Vec<&str> = members.iter().map(|&member| module(&report.nodes[member])).collect();
            Entry {
                first,
                position: members[0],
                count: members.len(),
                module: pattern(&paths),
                seconds: members.iter().map(|&member| spent[member].0).sum(),
                runs: members.iter().map(|&member| spent[member].1).sum(),
            }
        };
        fold(keyed).into_iter().map(entry).collect()
    }

    pub(super) fn details(&self, entry: &Entry) -> Vec<(&'static str, String)> {
        let mut details = entry.first.details();
        details.extend((!entry.module.is_empty()).then(|| ("module", entry.module.clone())));
        details.extend(
            self.of_floor(entry).map(|share| {
                ("time", format!("{} each, at {share} of the floor", duration(entry.seconds / entry.runs)))
            }),
        );
        details
    }

    fn of_floor(&self, entry: &Entry) -> Option<String> {
        let bandwidth = self.profile.as_ref().filter(|_| entry.seconds > 0.0)?.bandwidth;
        Some(percent(entry.first.bytes.iter().sum::<i64>() as f64 * entry.runs / bandwidth / entry.seconds))
    }

    fn all_entries(&self) -> Vec<Entry<'r>> {
        let mut entries: Vec<Entry> = (0..self.sections.len()).flat_map(|section| self.entries(section)).collect();
        entries.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        entries
    }

    /// The whole that shares are of. The profiler may slow the steps beyond the call's own time.
    fn whole(&self) -> f64 {
        let busy: f64 = self.events().map(|(event, _)| event.seconds).sum();
        self.profile.as_ref().map_or(0.0, |profile| profile.seconds.max(busy))
    }

    /// The time of a call, by the kind of work.
    pub(super) fn headline(&self) -> Option<String> {
        let seconds = self.profile.as_ref()?.seconds;
        let kind = |node: &Node| match node.work {
            Work::Launch { .. } => "in generated kernels",
            Work::Library { .. } => "in library calls",
            Work::Opaque { .. } | Work::Bodies { .. } => "in other ops of PyTorch",
        };
        let kinds = fold(self.events().map(|(event, node)| (kind(node), event.seconds)));
        let mut parts: Vec<(&str, f64)> = kinds.into_iter().map(|(kind, own)| (kind, own.iter().sum())).collect();
        parts.push(("on the host or outside the graphs", self.idle()));
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let parts: Vec<String> =
            parts.iter().map(|(kind, own)| format!("{} {kind}", percent(own / self.whole()))).collect();
        Some(format!("A call takes {}: {}.", duration(seconds), parts.join(", ")))
    }

    fn idle(&self) -> f64 {
        self.whole() - self.events().map(|(event, _)| event.seconds).sum::<f64>()
    }

    /// The costliest entries, and then the others together.
    pub(super) fn shares(&self) -> Vec<Share> {
        const MAX_ROWS: usize = 10;
        let mut entries = self.all_entries();
        entries.retain(|entry| entry.seconds > 0.0);
        let (whole, others) = (self.whole(), entries.split_off(entries.len().min(MAX_ROWS)));
        let share = |seconds: f64, of_floor, what, place| Share {
            of_call: percent(seconds / whole),
            time: duration(seconds),
            of_floor,
            what,
            place,
        };
        let row = |entry: &Entry| {
            let place = if entry.module.is_empty() { line(&entry.first.location) } else { entry.module.clone() };
            share(entry.seconds, self.of_floor(entry).unwrap_or_default(), entry.title(), place)
        };
        let rest = (!others.is_empty()).then(|| {
            let what = format!("{} more", others.len());
            share(others.iter().map(|entry| entry.seconds).sum(), String::new(), what, String::new())
        });
        entries.iter().map(row).chain(rest).collect()
    }

    /// The findings, and the ops that have no generated code and no library, the costliest first.
    pub(super) fn advice(&self) -> Vec<String> {
        let fallback = |entry: Entry| {
            let Work::Opaque { reason, .. } = &entry.first.work else { return None };
            let cost =
                self.profile.as_ref().map(|_| format!(", for {} of the time", percent(entry.seconds / self.whole())));
            Some(format!("{} at {}{}: {reason}", entry.title(), line(&entry.first.location), cost.unwrap_or_default()))
        };
        self.findings.iter().cloned().chain(self.all_entries().into_iter().filter_map(fallback)).collect()
    }
}

/// The values of each key, in the order in which the keys first come.
pub(super) fn fold<K: Clone + Eq + Hash, V>(items: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut positions) = (Vec::<(K, Vec<V>)>::new(), HashMap::new());
    for (key, value) in items {
        let position = *positions.entry(key.clone()).or_insert(groups.len());
        if position == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[position].1.push(value);
    }
    groups
}

pub(super) fn times(count: usize) -> String {
    if count > 1 { format!(" ×{count}") } else { String::new() }
}

pub(super) fn duration(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms")];
    let (unit, name) = units.into_iter().find(|&(unit, _)| seconds >= unit).unwrap_or((1e-6, "µs"));
    let digits = [100.0, 10.0].into_iter().take_while(|&bound| seconds / unit < bound).count();
    format!("{:.digits$} {name}", seconds / unit)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// `layers.*.norm` for `layers.3.norm`.
fn without_numbers(path: &str) -> String {
    path.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part }).collect::<Vec<_>>().join(".")
}

/// What paths that differ only in numbers have in common.
fn pattern(paths: &[&str]) -> String {
    let is_common = |at: usize, part: &str| paths.iter().all(|path| path.split('.').nth(at) == Some(part));
    let parts = paths[0].split('.').enumerate().map(|(at, part)| if is_common(at, part) { part } else { "*" });
    parts.collect::<Vec<_>>().join(".")
}
