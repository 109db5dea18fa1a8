//! `allhands plan`.

use crate::{Outcome, allhands, json};

#[test]
fn a_ring_has_its_textbook_rounds_and_bytes() {
    let plan = &json("plan all_reduce --ranks 8 --hosts 8 --size 8M --algorithm ring")[0];
    assert_eq!([&plan["rounds"], &plan["bytes_sent"]], [14, 14 << 20]);
    assert!(plan["predicted_us"].as_f64().unwrap() > 0.0);
    assert!(plan["alternatives"].as_array().unwrap().iter().any(|other| other["algorithm"] == "tree"));
}

#[test]
fn it_names_the_algorithm_that_a_job_then_uses() {
    let crowded = if std::thread::available_parallelism().unwrap().get() < 4 { "--crowded" } else { "" };
    for collective in ["all_reduce", "broadcast", "all_to_all"] {
        for row in json(&format!("bench {collective} --ranks 4 --sizes 16,256K --transport tcp -n 1 --no-bind")) {
            let plan = json(&format!("plan {collective} --ranks 4 --size {} --transport tcp {crowded}", row["bytes"]));
            assert_eq!(plan[0]["algorithm"], row["algorithm"], "{row}");
        }
    }
}

#[test]
fn the_extremes_get_a_plan() {
    for collective in allhands::Collective::ALL {
        for layout in ["--ranks 1 --size 0", "--ranks 4096 --hosts 500 --size 18446744073709551615"] {
            assert!(json(&format!("plan {collective} {layout}"))[0]["predicted_us"].is_f64());
        }
    }
}

#[test]
fn a_schedule_is_drawn_and_times_are_called_predictions() {
    let text = Outcome::of(&mut allhands("plan broadcast --ranks 2 -r 1 --algorithm tree --draw")).expect(0).text();
    assert!(
        text.contains("predicted time") && text.contains("round 0\n  rank 0   =   from 1\n  rank 1   >   to 0"),
        "{text}"
    );
}
