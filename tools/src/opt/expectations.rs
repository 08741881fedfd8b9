//! `--verify-diagnostics`: comments such as `// expected-error @+1 {{text}}` announce the errors of a test.

use primfuse::ir::Location;

use crate::Failure;

const MARK: &str = "expected-error";

/// What is wrong, given that processing `text` gave `actual`: an error that no comment announces, and the comments
/// that no error matches.
pub(super) fn unmet(text: &str, file: &str, mut actual: Option<Failure>) -> Vec<Failure> {
    let mut failures = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let Some((before, after)) = line.split_once(MARK) else { continue };
        let here =
            Location { file: Some(file.into()), line: number, column: before.chars().count() as u32 + 1, node: None };
        let Some((expected_line, expected)) = parse(after, number) else {
            failures.push(Failure::At(here, format!("write `{MARK} {{{{text}}}}` or `{MARK} @+1 {{{{text}}}}`")));
            continue;
        };
        let matches = |failure: &mut Failure| matches!(failure, Failure::At(location, message) if location.line == expected_line && message.contains(expected));
        if actual.take_if(matches).is_none() {
            failures.push(Failure::At(here, format!("the expected error \"{expected}\" was not produced")));
        }
    }
    actual.into_iter().chain(failures).collect()
}

/// The line and the text that a comment on line `number` expects.
fn parse(comment: &str, number: u32) -> Option<(u32, &str)> {
    let (place, rest) = comment.split_once("{{")?;
    let offset = match place.trim() {
        "" => 0,
        "@above" => -1,
        "@below" => 1,
        relative => relative.strip_prefix('@')?.parse().ok()?,
    };
    Some((number.checked_add_signed(offset)?, rest.rsplit_once("}}")?.0))
}
