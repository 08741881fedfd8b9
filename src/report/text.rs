//! An account as text: what matters most, and then each graph.

use std::fmt;

use super::account::{Account, Share};

impl fmt::Display for Account<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(headline) = self.headline() {
            let shares = self.shares();
            let width = shares.iter().map(|share| share.what.chars().count()).max().unwrap_or(0);
            writeln!(f, "{headline}\n\n  share      time  floor  step")?;
            for Share { of_call, time, of_floor, what, place } in shares {
                writeln!(f, "{}", format!("{of_call:>7} {time:>9} {of_floor:>6}  {what:width$}  {place}").trim_end())?;
            }
            writeln!(f)?;
        }
        let advice = self.advice();
        if !advice.is_empty() {
            writeln!(f, "Worth a look:")?;
            advice.iter().try_for_each(|text| writeln!(f, "  - {text}"))?;
            writeln!(f)?;
        }
        for (position, section) in self.sections.iter().enumerate() {
            if !section.title.is_empty() {
                writeln!(f, "{}{}", if position > 0 { "\n" } else { "" }, section.title)?;
            }
            writeln!(f, "{}", section.report.summary())?;
            for entry in self.entries(position) {
                writeln!(f, "{:>4}. {}", entry.position + 1, entry.title())?;
                self.details(&entry).iter().try_for_each(|(label, text)| writeln!(f, "        {label:<9}{text}"))?;
            }
            section.report.refusals().iter().try_for_each(|text| writeln!(f, "{text}"))?;
        }
        Ok(())
    }
}
