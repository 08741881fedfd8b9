//! Reading a tensor that may be too large to copy whole.

use primfuse_dialects::{Device, interrupt};

use super::{Tensor, zeros};
use crate::Result;

const PIECE_BYTES: usize = 4 << 20;

impl Tensor {
    /// Hands over the bytes of the elements in row-major order, a few megabytes at a time if the tensor is row-major or
    /// a transposed matrix.
    pub(crate) fn for_each_piece(&self, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let size = self.dtype().size();
        match (self.shape(), self.strides()) {
            _ if self.is_contiguous() => {
                let bytes = self.geometry.numel() as usize * size;
                let mut room = zeros(bytes.min(PIECE_BYTES))?;
                (0..bytes).step_by(PIECE_BYTES).try_for_each(|done| {
                    interrupt::poll();
                    let piece = &mut room[..PIECE_BYTES.min(bytes - done)];
                    self.storage.read(self.start() + done, piece)?;
                    take(piece)
                })
            }
            (&[rows @ 1..=i64::MAX, columns @ 1..=i64::MAX], &[1, stride]) if self.device() == Device::Cpu => {
                let [rows, columns, stride] = [rows, columns, stride].map(|size| size as usize);
                let most_rows = (PIECE_BYTES / (columns * size)).clamp(1, rows);
                let (mut column, mut room) = (zeros(most_rows * size)?, zeros(most_rows * columns * size)?);
                (0..rows).step_by(most_rows).try_for_each(|top| {
                    interrupt::poll();
                    let column = &mut column[..most_rows.min(rows - top) * size];
                    for at in 0..columns {
                        self.storage.read(self.start() + (at * stride + top) * size, column)?;
                        for (element, row) in column.chunks(size).zip(room.chunks_mut(columns * size)) {
                            row[at * size..][..size].copy_from_slice(element);
                        }
                    }
                    take(&room[..column.len() * columns])
                })
            }
            _ => take(&self.to_bytes()?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_are_the_bytes() {
        let whole = Tensor::from_slice(&[1 << 21], &Vec::from_iter(0..1i32 << 21)).unwrap();
        for (shape, strides) in [([2047, 1024], [1024, 1]), ([1400, 1001], [1, 1403]), ([3, 5], [2, 7])] {
            let (view, mut joined) = (whole.as_strided(&shape, &strides, 5).unwrap(), Vec::new());
            view.for_each_piece(&mut |piece| {
                assert!(piece.len() <= PIECE_BYTES);
                joined.extend_from_slice(piece);
                Ok(())
            })
            .unwrap();
            assert!(joined == view.to_bytes().unwrap());
        }
    }
}
