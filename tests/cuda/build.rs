//! Gives the stand-in the driver's name. Once it is loaded, opening `libcuda.so` finds it rather than any file.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
}
