//! Quantities as people read them.

pub fn bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", digits(bytes as f64 / 1024f64.powi(power as i32)))
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{} us", digits(seconds * 1e6)),
        ..1.0 => format!("{} ms", digits(seconds * 1e3)),
        _ => format!("{} s", digits(seconds)),
    }
}

pub fn rate(bytes_per_second: f64) -> String {
    match bytes_per_second {
        ..1e9 => format!("{} MB/s", digits(bytes_per_second / 1e6)),
        _ => format!("{} GB/s", digits(bytes_per_second / 1e9)),
    }
}

/// About three significant digits.
fn digits(number: f64) -> f64 {
    let scale = match number {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    (number * scale).round() / scale
}
