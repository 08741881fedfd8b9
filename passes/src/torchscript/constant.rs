//! The values of `prim::Constant`.

use primfuse_dialects::{Attr, Error, Result, Scalar, TensorType, ensure};

use super::item::Item;
use super::syntax::{self, Annotation};

/// Each element of a constant tensor becomes an op.
const MAX_ELEMENTS: usize = 4096;

/// The constant that is not a tensor.
pub(super) fn host_value<'b>(annotation: &Annotation, text: &str) -> Result<Item<'b>> {
    Ok(match annotation {
        Annotation::Other("int") => Item::constant(text.parse::<i64>().map_err(|_| malformed(text))?),
        Annotation::Other("float") => Item::constant(number(text)?.as_f64()),
        Annotation::Other("bool") => Item::constant(number(text)?.as_bool()),
        Annotation::Other("complex") => Item::Constant(sum_of_parts(text)?),
        Annotation::Other("Scalar") => Item::constant(number(text)?),
        Annotation::Other("str") => Item::Constant(Attr::Str(string(text)?)),
        Annotation::Other("Device") => Item::Constant(Attr::Device(syntax::device(&string(text)?)?)),
        Annotation::List(item) => {
            // An empty list is spelt `annotate(List[int], [])`.
            let inside =
                text.rsplit_once('[').and_then(|(_, rest)| rest.split_once(']')).ok_or_else(|| malformed(text))?;
            Item::list(words(inside.0).map(|word| host_value(item, word)).collect::<Result<Vec<_>>>()?)?
        }
        _ => return Err(Error::unsupported("a constant of this type cannot be imported")),
    })
}

/// The elements of a constant tensor: `{2.5}`, `{1, 2}` or `{(2.5,-1)}`, or `1  2 [ CPULongType{2} ]`.
pub(super) fn elements(ty: &TensorType, text: &str) -> Result<Vec<Attr>> {
    let is_exact_as_table = !(ty.dtype.is_float() || ty.dtype.is_complex()) || ty.numel() == 0;
    let listed = match text.strip_prefix('{') {
        Some(rest) => rest.strip_suffix('}'),
        // This form rounds floats to four decimals, and drops imaginary parts.
        None => text.split_once('[').map(|(listed, _)| listed).filter(|_| is_exact_as_table),
    };
    let lost =
        || Error::unsupported("the text does not hold this tensor's exact values: make it an input of the graph");
    let listed = listed.ok_or_else(lost)?;
    let elements = if ty.dtype.is_complex() && listed.trim_start().starts_with('(') {
        pairs(listed)?
    } else {
        // A tensor of three or more dimensions is printed in slices, with headings such as `(1,.,.) =`.
        let numbers = listed.split_whitespace().filter(|word| !word.starts_with(['(', '='])).flat_map(words);
        numbers.map(|word| Ok(number(word)?.cast(ty.dtype).into())).collect::<Result<_>>()?
    };
    ensure!(ty.numel() == elements.len() as i64, "{ty} cannot hold {} elements", elements.len());
    ensure!(elements.len() <= MAX_ELEMENTS, "a constant has at most {MAX_ELEMENTS} elements: make it an input");
    Ok(elements)
}

/// Complex numbers that are spelt `(2.5,-1), (0,1)`.
fn pairs(text: &str) -> Result<Vec<Attr>> {
    let pair = |piece: &str| {
        let inside = piece.trim_start_matches([',', ' ']).strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let (real, imaginary) = inside.and_then(|inside| inside.split_once(',')).ok_or_else(|| malformed(text))?;
        complex(real, imaginary)
    };
    text.trim().split_inclusive(')').map(pair).collect()
}

/// A complex number that is spelt `2.5-1e-05j`.
fn sum_of_parts(text: &str) -> Result<Attr> {
    let sum = text.strip_suffix('j').ok_or_else(|| malformed(text))?;
    let mut signs = sum.match_indices(['+', '-']).map(|(at, _)| at);
    let sign = signs.find(|&at| at > 0 && !sum[..at].ends_with('e')).ok_or_else(|| malformed(text))?;
    complex(&sum[..sign], sum[sign..].trim_start_matches('+'))
}

fn complex(real: &str, imaginary: &str) -> Result<Attr> {
    let part = |text: &str| Ok(Scalar::Float(number(text.trim())?.as_f64()));
    Ok(Attr::Complex(Box::new([part(real)?, part(imaginary)?])))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|word| !word.is_empty())
}

fn number(text: &str) -> Result<Scalar> {
    match text {
        "True" | "False" => Ok(Scalar::Bool(text == "True")),
        "-0" => Ok(Scalar::Float(-0.0)),
        _ => text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Float)).map_err(|_| malformed(text)),
    }
}

fn string(text: &str) -> Result<String> {
    let quoted = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).ok_or_else(|| malformed(text))?;
    Ok(quoted.replace("\\\"", "\"").replace("\\\\", "\\"))
}

fn malformed(text: &str) -> Error {
    let shown: String = text.chars().take(40).collect();
    Error::Syntax(Default::default(), format!("`{}` is not a value of the constant's type", shown.escape_debug()))
}
