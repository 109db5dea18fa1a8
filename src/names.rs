//! Finds an enum's value by a name that a person typed.

/// Text that names none of an enum's values. It prints with the names that would have worked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} {text:?}; expected one of: {expected}")]
pub struct UnknownName {
    what: &'static str,
    text: String,
    expected: String,
}

/// The value among `all` that has `text` as one of its `names`, of which the first is the one to suggest. Case,
/// surrounding space, hyphens and underscores do not count.
pub(crate) fn find<T: Copy>(
    what: &'static str,
    text: &str,
    all: &[T],
    names: fn(T) -> &'static [&'static str],
) -> Result<T, UnknownName> {
    let simplify = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
    let wanted = simplify(text);
    all.iter().copied().find(|&value| names(value).iter().any(|name| simplify(name) == wanted)).ok_or_else(|| {
        let expected: Vec<_> = all.iter().map(|&value| names(value)[0]).collect();
        UnknownName { what, text: text.to_owned(), expected: expected.join(", ") }
    })
}
