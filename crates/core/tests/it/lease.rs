use std::time::Duration;

use dispatcher_core::{Fault, LeaseKeeper, LeaseRequest, Ownership};

const TTL: Duration = Duration::from_secs(1);

/// Requests and answers are delayed or lost at random, by up to twice the lease.
#[test]
fn two_instances_never_hold_the_lease_together() {
    let mut takeovers = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut keepers = [LeaseKeeper::new(TTL), LeaseKeeper::new(TTL)];
        let (mut holder, mut epoch, mut expires) = (0, 0, Duration::ZERO);
        // For each instance: the request, when it was sent, when it is answered, and the answer.
        let mut calls = [None, None];
        for now in (0..2000).map(|tick| Duration::from_millis(tick * 10)) {
            for (me, keeper) in keepers.iter_mut().enumerate() {
                if let (None, Some(request)) = (&calls[me], keeper.due(now)) {
                    let answer = match request {
                        _ if rng.u8(..4) == 0 => Err(Fault::transient("lost")),
                        LeaseRequest::Renew if keeper.epoch() != Some(epoch) => {
                            Err(Fault::deposed("late"))
                        }
                        LeaseRequest::Acquire if holder != me && now < expires => {
                            Ok(Ownership::Standby { owner: "other".into() })
                        }
                        _ => {
                            takeovers += u32::from(holder != me);
                            epoch += i64::from(request == LeaseRequest::Acquire);
                            (holder, expires) = (me, now + TTL);
                            Ok(Ownership::Leased { epoch })
                        }
                    };
                    let longest = if rng.u8(..8) == 0 { 2000 } else { 50 };
                    calls[me] = Some((
                        request,
                        now,
                        now + Duration::from_millis(rng.u64(..longest)),
                        answer,
                    ));
                }
                match calls[me].take_if(|(_, _, answered_at, _)| now >= *answered_at) {
                    Some((LeaseRequest::Acquire, sent, _, Ok(answer))) => {
                        keeper.acquired(answer, sent, now)
                    }
                    Some((LeaseRequest::Renew, sent, _, Ok(_))) => keeper.renewed(sent),
                    Some((.., Err(fault))) => keeper.failed(&fault, now),
                    None => {}
                }
            }
            assert!(!keepers.iter().all(|keeper| keeper.is_held(now)), "seed {seed} at {now:?}");
        }
    }
    assert!(takeovers > 200, "{takeovers}");
}

#[test]
fn a_failed_renewal_is_repeated_and_only_deposing_ends_the_lease() {
    let at = Duration::from_millis;
    let mut keeper = LeaseKeeper::new(TTL);
    keeper.acquired(Ownership::Leased { epoch: 1 }, at(0), at(10));
    keeper.failed(&Fault::transient("timeout"), at(400));
    assert!(keeper.is_held(at(400)));
    assert_eq!((keeper.due(at(400)), keeper.due(at(450))), (None, Some(LeaseRequest::Renew)));
    keeper.failed(&Fault::deposed("reset"), at(500));
    assert!(!keeper.is_held(at(500)));
    assert_eq!(keeper.due(at(550)), Some(LeaseRequest::Acquire));
}
