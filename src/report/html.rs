//! Reports as one self-contained page. The graph is drawn as its nodes in order, with an arc for each value that
//! passes through memory, which stays legible at any length.

use std::collections::HashMap;
use std::fmt::{self, Write};

use primfuse_dialects::interrupt;

use super::graph::{Node, Work};
use super::{Report, Stage};
use crate::Result;

/// In pixels.
const ROW_HEIGHT: usize = 96;
const GUTTER: usize = 120;

/// The golden angle: each new kernel's hue falls far from all the earlier ones.
const HUE_STEP: usize = 137;

/// A page with a section for each report, under its title.
pub fn page<'r>(reports: impl IntoIterator<Item = (&'r str, &'r Report)>) -> Result<String> {
    let style = include_str!("page.css");
    let mut html = format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>primfuse</title>\n\
         <style>\n:root {{ --row: {ROW_HEIGHT}px; }}\n{style}</style>\n"
    );
    for (title, report) in reports {
        let stages = Stage::ALL.iter().map(|&(stage, name)| Ok((name, report.ir(stage)?)));
        // Writing to a string cannot fail.
        let _ = section(&mut html, title, report, &stages.collect::<Result<Vec<_>>>()?);
    }
    Ok(html + "</html>\n")
}

fn section(html: &mut String, title: &str, report: &Report, stages: &[(&str, String)]) -> fmt::Result {
    writeln!(html, "<h1>{}</h1>\n<p>{}</p>", Escaped(title), report.summary())?;
    graph(html, &report.nodes)?;
    if !report.stages.refusals.is_empty() {
        writeln!(html, "<h2>Refused fusions</h2>\n<ul>")?;
        for refusal in &report.stages.refusals {
            let (place, reason) = (refusal.location.to_string(), Escaped(&refusal.reason));
            writeln!(html, "<li><code>{}</code>: {reason}", Escaped(&place))?;
        }
        writeln!(html, "</ul>")?;
    }
    writeln!(html, "<h2>Stages</h2>")?;
    for (name, text) in stages {
        writeln!(html, "<details><summary>{name}</summary><pre>{}</pre></details>", Escaped(text))?;
    }
    Ok(())
}

fn graph(html: &mut String, nodes: &[Node]) -> fmt::Result {
    let mut hues = HashMap::new();
    let colours = nodes.iter().map(|node| match &node.work {
        Work::Launch { kernels, .. } => {
            let next = (210 + hues.len() * HUE_STEP) % 360;
            format!("hsl({} 65% 48%)", hues.entry(kernels).or_insert(next))
        }
        Work::Opaque { .. } | Work::Bodies { .. } => "gray".into(),
    });
    let colours: Vec<String> = colours.collect();
    let middle = |position: usize| position * ROW_HEIGHT + ROW_HEIGHT / 2;
    writeln!(html, "<div class=\"graph\">\n<svg width=\"{GUTTER}\" height=\"{}\">", nodes.len() * ROW_HEIGHT)?;
    for (position, node) in nodes.iter().enumerate() {
        interrupt::checkpoint();
        for &source in &node.sources {
            let (from, to, colour) = (middle(source) + 8, middle(position) - 8, &colours[source]);
            let bulge = GUTTER - (30 * (position - source).isqrt()).min(GUTTER);
            writeln!(
                html,
                "<path d=\"M{GUTTER} {from} C{bulge} {from} {bulge} {to} {GUTTER} {to}\" stroke=\"{colour}\"/>"
            )?;
        }
    }
    writeln!(html, "</svg>\n<ol>")?;
    for (node, colour) in nodes.iter().zip(&colours) {
        write!(html, "<li style=\"--colour: {colour}\"><b>{}</b><dl>", Escaped(&node.title()))?;
        for (label, text) in node.details() {
            write!(html, "<dt>{label}<dd title=\"{0}\">{0}", Escaped(&text))?;
        }
        writeln!(html, "</dl>")?;
    }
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
