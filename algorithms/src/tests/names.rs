//! Names as people type them.

use super::*;

#[test]
fn names_survive_printing_and_parsing() {
    for &collective in Collective::ALL {
        assert_eq!(collective.to_string().parse(), Ok(collective));
    }
    for &algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
    }
}

#[test]
fn case_and_separators_do_not_matter() {
    for text in ["all_reduce", "allreduce", "AllReduce", " ALL-REDUCE\n"] {
        assert_eq!(text.parse(), Ok(Collective::AllReduce));
    }
    assert_eq!("Halving_Doubling".parse(), Ok(Algorithm::HalvingDoubling));
}

#[test]
fn an_unknown_name_is_quoted_beside_the_choices() {
    let message = "rnig\n".parse::<Algorithm>().unwrap_err().to_string();
    assert!(message.starts_with(r#"unknown algorithm "rnig\n"; expected one of: ring, tree, "#), "{message}");
    assert!("".parse::<Collective>().is_err());
}
