//! Gives the shared library the name under which `c/install` installs it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // Its threads and its exit and fork handlers may outlive a `dlclose`, so it is never unloaded.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,liballhands.so.0,-z,nodelete");
    }
}
