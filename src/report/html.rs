//! An account as one self-contained page. A graph is drawn as its nodes in order, with an arc for each value that
//! passes through memory, which stays legible at any length.

use std::fmt::{self, Write};

use primfuse_dialects::interrupt;

use super::Stage;
use super::account::{Account, Share, duration};
use super::graph::{Node, Work};
use crate::Result;

/// In pixels.
const ROW_HEIGHT: usize = 112;
const GUTTER: usize = 120;

/// The timeline is broken into lines, so that a step of a few thousandths of a call can still be pointed at.
const EVENTS_PER_LINE: usize = 120;
const MAX_LINES: usize = 8;

impl Account<'_> {
    /// The account as HTML, with a timeline if it was measured, and the IR of every stage.
    pub fn page(&self) -> Result<String> {
        let style = include_str!("page.css");
        let mut html = format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>primfuse</title>\n\
             <style>\n:root {{ --row: {ROW_HEIGHT}px; }}\n{style}</style>\n"
        );
        // Writing to a string cannot fail.
        let _ = self.overview(&mut html);
        for (position, section) in self.sections.iter().enumerate() {
            let stages = Stage::ALL.iter().map(|&(stage, name)| Ok((name, section.report.ir(stage)?)));
            let _ = self.section(&mut html, position, &stages.collect::<Result<Vec<_>>>()?);
        }
        Ok(html + "</html>\n")
    }

    fn overview(&self, html: &mut String) -> fmt::Result {
        if let Some(headline) = self.headline() {
            writeln!(html, "<h1>Where the time goes</h1>\n<p>{headline}</p>")?;
            self.timeline(html)?;
            writeln!(html, "<table>\n<tr><th>Share<th>Time<th>Of the floor<th>Step<th>Where")?;
            for Share { of_call, time, of_floor, what, place } in self.shares() {
                writeln!(
                    html,
                    "<tr><td>{of_call}<td>{time}<td>{of_floor}<td>{}<td>{}",
                    Escaped(&what),
                    Escaped(&place)
                )?;
            }
            writeln!(html, "</table>")?;
        }
        list(html, "Worth a look", &self.advice())
    }

    fn timeline(&self, html: &mut String) -> fmt::Result {
        let end = self.events().map(|(event, _)| event.start + event.seconds).fold(f64::MIN_POSITIVE, f64::max);
        let lines = self.events().count().div_ceil(EVENTS_PER_LINE).clamp(1, MAX_LINES);
        let span = end / lines as f64;
        for from in (0..lines).map(|line| line as f64 * span) {
            write!(html, "<div class=\"timeline\"><span>{}</span><div>", duration(from))?;
            for (event, node) in self.events() {
                if event.start < from + span && event.start + event.seconds > from {
                    let [left, width] = [event.start - from, event.seconds].map(|seconds| 100.0 * seconds / span);
                    let (title, time) = (node.title(), duration(event.seconds));
                    write!(html, "<i style=\"left: {left:.3}%; width: {width:.3}%; --colour: {}\"", colour(node))?;
                    write!(html, " title=\"{}: {time}\"></i>", Escaped(&title))?;
                }
            }
            writeln!(html, "</div></div>")?;
        }
        let keys = [(KERNEL, "generated kernel"), (LIBRARY, "library call"), (PYTORCH, "other op of PyTorch")];
        write!(html, "<p class=\"key\">")?;
        keys.iter().try_for_each(|(colour, name)| write!(html, "<span style=\"--colour: {colour}\">{name}</span> "))?;
        writeln!(html, "In a gap the device waits. This call ran under the profiler, and took {}.</p>", duration(end))
    }

    fn section(&self, html: &mut String, position: usize, stages: &[(&str, String)]) -> fmt::Result {
        let (section, report) = (&self.sections[position], self.sections[position].report);
        writeln!(html, "<h1>{}</h1>\n<p>{}</p>\n<ol class=\"steps\">", Escaped(&section.title), report.summary())?;
        for entry in self.entries(position) {
            card(html, entry.first, entry.position, &entry.title(), &self.details(&entry))?;
        }
        writeln!(html, "</ol>")?;
        list(html, "Refused fusions", &report.refusals())?;
        writeln!(html, "<h2>In full</h2>\n<details><summary>every step, with what it reads</summary>")?;
        graph(html, &report.nodes)?;
        writeln!(html, "</details>")?;
        for (name, text) in stages {
            writeln!(html, "<details><summary>{name}</summary><pre>{}</pre></details>", Escaped(text))?;
        }
        Ok(())
    }
}

const KERNEL: &str = "#2a7fd4";
const LIBRARY: &str = "#8a8f98";
const PYTORCH: &str = "#e0762b";

fn colour(node: &Node) -> &'static str {
    match node.work {
        Work::Launch { .. } | Work::Bodies { .. } => KERNEL,
        Work::Library { .. } => LIBRARY,
        Work::Opaque { .. } => PYTORCH,
    }
}

fn list(html: &mut String, heading: &str, items: &[String]) -> fmt::Result {
    if items.is_empty() {
        return Ok(());
    }
    writeln!(html, "<h2>{heading}</h2>\n<ul>")?;
    items.iter().try_for_each(|item| writeln!(html, "<li>{}", Escaped(item)))?;
    writeln!(html, "</ul>")
}

fn card(html: &mut String, node: &Node, position: usize, title: &str, details: &[(&str, String)]) -> fmt::Result {
    write!(html, "<li value=\"{}\" style=\"--colour: {}\"><b>{}</b><dl>", position + 1, colour(node), Escaped(title))?;
    details.iter().try_for_each(|(label, text)| write!(html, "<dt>{label}<dd title=\"{0}\">{0}", Escaped(text)))?;
    writeln!(html, "</dl>")
}

fn graph(html: &mut String, nodes: &[Node]) -> fmt::Result {
    let middle = |position: usize| position * ROW_HEIGHT + ROW_HEIGHT / 2;
    writeln!(html, "<div class=\"graph\">\n<svg width=\"{GUTTER}\" height=\"{}\">", nodes.len() * ROW_HEIGHT)?;
    for (position, node) in nodes.iter().enumerate() {
        interrupt::checkpoint();
        for &source in &node.sources {
            let (from, to, colour) = (middle(source) + 8, middle(position) - 8, colour(&nodes[source]));
            let bulge = GUTTER - (30 * (position - source).isqrt()).min(GUTTER);
            writeln!(
                html,
                "<path d=\"M{GUTTER} {from} C{bulge} {from} {bulge} {to} {GUTTER} {to}\" stroke=\"{colour}\"/>"
            )?;
        }
    }
    writeln!(html, "</svg>\n<ol class=\"steps\">")?;
    nodes
        .iter()
        .enumerate()
        .try_for_each(|(position, node)| card(html, node, position, &node.title(), &node.details()))?;
    writeln!(html, "</ol>\n</div>")
}

/// Text that is safe in an element and in a quoted attribute.
struct Escaped<'t>(&'t str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            _ => f.write_char(letter),
        })
    }
}
