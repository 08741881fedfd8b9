//! Identities of bits, comparisons and selections.

use primfuse_dialects::DType;

use super::{Rule, any, bits, floats, integers, rule};

fn booleans(dtype: DType) -> bool {
    dtype == DType::Bool
}

pub fn rules() -> Vec<Rule> {
    vec![
        // As a `bool`, 0 is false and -1 is true.
        rule("(and ?x -1)", "?x", bits),
        rule("(and ?x 0)", "0", bits),
        rule("(and ?x ?x)", "?x", bits),
        rule("(and ?x (not ?x))", "0", bits),
        rule("(or ?x 0)", "?x", bits),
        rule("(or ?x -1)", "-1", bits),
        rule("(or ?x ?x)", "?x", bits),
        rule("(or ?x (not ?x))", "-1", bits),
        rule("(xor ?x 0)", "?x", bits),
        rule("(xor ?x -1)", "(not ?x)", bits),
        rule("(xor ?x ?x)", "0", bits),
        rule("(not (not ?x))", "?x", bits),
        rule("(and (not ?x) (not ?y))", "(not (or ?x ?y))", bits),
        rule("(or (not ?x) (not ?y))", "(not (and ?x ?y))", bits),
        rule("(shl ?x 0)", "?x", integers),
        rule("(shr ?x 0)", "?x", integers),
        // Comparisons. NaN is unordered, and differs from itself.
        rule("(eq ?x ?x)", "true", bits),
        rule("(ne ?x ?x)", "false", bits),
        rule("(le ?x ?x)", "true", bits),
        rule("(lt ?x ?x)", "false", any),
        rule("(ne ?x false)", "?x", booleans),
        rule("(eq ?x true)", "?x", booleans),
        rule("(eq ?x false)", "(not ?x)", booleans),
        rule("(not (eq ?x ?y))", "(ne ?x ?y)", any),
        rule("(not (ne ?x ?y))", "(eq ?x ?y)", any),
        rule("(not (lt ?x ?y))", "(le ?y ?x)", bits),
        rule("(not (le ?x ?y))", "(lt ?y ?x)", bits),
        // Choices.
        rule("(select true ?x ?y)", "?x", any),
        rule("(select false ?x ?y)", "?y", any),
        rule("(select ?if ?x ?x)", "?x", any),
        rule("(select (not ?if) ?x ?y)", "(select ?if ?y ?x)", any),
        rule("(select ?if (select ?if ?x ?y) ?z)", "(select ?if ?x ?z)", any),
        rule("(select ?if ?x (select ?if ?y ?z))", "(select ?if ?x ?z)", any),
        rule("(min ?x ?x)", "?x", any),
        rule("(max ?x ?x)", "?x", any),
        rule("(min ?x inf)", "?x", floats),
        rule("(max ?x -inf)", "?x", floats),
    ]
}
