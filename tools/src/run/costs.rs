//! `--costs`: what the simulator counts for each launch.

use primfuse::runtime::LaunchCost;

use crate::Result;
use crate::failure::print;

type Column = (&'static str, fn(&LaunchCost) -> String);

const COLUMNS: [Column; 11] = [
    ("blocks", |cost| format!("{:.0}", cost.blocks)),
    ("threads", |cost| cost.threads.to_string()),
    ("in_flight", |cost| format!("{:.0}", cost.blocks_in_flight)),
    ("elements", |cost| format!("{:.0}", cost.elements)),
    ("bytes", |cost| format!("{:.0}", cost.needed_bytes)),
    ("moved", |cost| format!("{:.2}", cost.moved_bytes / cost.needed_bytes.max(1.0))),
    ("requested", |cost| format!("{:.2}", cost.requested_bytes / cost.needed_bytes.max(1.0))),
    ("idle_lanes", |cost| format!("{:.2}", cost.idle_lanes.fraction())),
    ("idle_threads", |cost| format!("{:.2}", cost.idle_threads.fraction())),
    ("conflicts", |cost| format!("{:.2}", cost.bank_conflicts.fraction())),
    ("instructions", |cost| format!("{:.1}", cost.instructions / cost.elements.max(1.0))),
];

/// Prints a table with a row for each launch.
pub(super) fn report(costs: &[LaunchCost]) -> Result<()> {
    let mut lines = vec![String::new(); costs.len() + 1];
    for (heading, cell) in COLUMNS {
        let cells: Vec<String> = std::iter::once(heading.into()).chain(costs.iter().map(cell)).collect();
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        lines.iter_mut().zip(cells).for_each(|(line, cell)| line.push_str(&format!("{cell:>width$}  ")));
    }
    let names = std::iter::once("kernel").chain(costs.iter().map(|cost| &*cost.name));
    lines.iter().zip(names).try_for_each(|(line, name)| print(format_args!("{line}{name}\n")))
}
