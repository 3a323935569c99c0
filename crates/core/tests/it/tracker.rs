use dispatcher_core::Tracker;

#[test]
fn the_safe_position_is_the_last_one_before_the_oldest_unsettled_record() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tracker = Tracker::new();
        let (mut unsettled, mut positions, mut saved) = (Vec::new(), Vec::new(), None);
        for step in 0..200 {
            match rng.u8(0..5) {
                0 | 1 => unsettled.push((tracker.push_record(step), step)),
                2 => {
                    tracker.push_position(step);
                    positions.push(step);
                }
                _ if unsettled.is_empty() => {}
                _ => {
                    let (id, record) = unsettled.remove(rng.usize(..unsettled.len()));
                    assert_eq!((tracker.settle(id), tracker.settle(id)), (Some(record), None));
                }
            }
            saved = tracker.take_safe_position().or(saved);
            let oldest = unsettled.first().map_or(i32::MAX, |(_, record)| *record);
            assert_eq!(saved, positions.iter().copied().rfind(|at| *at < oldest), "seed {seed}");
            assert_eq!(tracker.is_empty(), unsettled.is_empty(), "seed {seed}");
        }
    }
}

#[test]
fn idle_positions_behind_an_unsettled_record_take_one_slot() {
    let mut tracker = Tracker::new();
    tracker.push_record(());
    (0..1000).for_each(|position| tracker.push_position(position));
    assert_eq!(tracker.len(), 2);
}
