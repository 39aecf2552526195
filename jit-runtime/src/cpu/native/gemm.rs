//! Matrix products through the `matrixmultiply` crate.

use super::spread;
use super::view::View;
use crate::dtype::DType;
use crate::error::Result;

/// The rows and columns of the result in one task.
const TILE: [i64; 2] = [256, 192];

/// # Safety
/// As `Native::run`.
pub(super) unsafe fn run(a: &View, b: &View, c: &View) -> Result<()> {
    let row = c.shape.len() - 2;
    let (m, n, k) = (c.shape[row], c.shape[row + 1], a.shape[row + 1]);
    let (down, across) = ((m + TILE[0] - 1) / TILE[0], (n + TILE[1] - 1) / TILE[1]);
    let cost = c.count(0).saturating_mul(k) / 32;
    spread(c.count(2) * down * across, cost, &|tasks| {
        for task in tasks.map(|task| task as i64) {
            let (batch, i, j) = (task / (down * across), task / across % down * TILE[0], task % across * TILE[1]);
            let at = |view: &View, i: i64, j: i64| {
                let index = view.start(batch, 2) + i * view.strides[row] + j * view.strides[row + 1];
                let address = view.base.wrapping_add_signed((index * view.dtype.bytes() as i64) as isize);
                (address, view.strides[row] as isize, view.strides[row + 1] as isize)
            };
            let (m, k, n) = ((m - i).min(TILE[0]) as usize, k as usize, (n - j).min(TILE[1]) as usize);
            let (wide, a, b, c) = (c.dtype == DType::F64, at(a, i, 0), at(b, 0, j), at(c, i, j));
            // SAFETY: the tile lies in the three views, and tasks write different tiles.
            unsafe {
                if wide {
                    matrixmultiply::dgemm(
                        m, k, n, 1.0, a.0 as _, a.1, a.2, b.0 as _, b.1, b.2, 0.0, c.0 as _, c.1, c.2,
                    );
                } else {
                    matrixmultiply::sgemm(
                        m, k, n, 1.0, a.0 as _, a.1, a.2, b.0 as _, b.1, b.2, 0.0, c.0 as _, c.1, c.2,
                    );
                }
            }
        }
    });
    Ok(())
}
