//! How much of its operands a group touches, for reports.

use primfuse_dialects::{Function, Sizes};

use super::Group;

/// For each parameter of a group, the most bytes that it reads and that it writes there at the hints of `sizes`: a gather
/// touches only the rows that it takes. `None` where the accesses do not tell.
pub fn bytes_touched(group: &Function, sizes: &Sizes) -> Option<Vec<[i64; 2]>> {
    let (own, _) = Group::from_function(group).ok().filter(|(own, _)| !own.is_nest())?;
    let mut bytes = vec![[0i64; 2]; group.body.params.len()];
    for access in own.accesses(&|size| sizes.hint(size)) {
        let total = &mut bytes[access.buffer][usize::from(access.is_write)];
        *total = total.saturating_add(access.bytes);
    }
    Some(bytes)
}
