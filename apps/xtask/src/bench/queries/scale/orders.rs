//! The orders of a shop, the writes to them, and the results that those writes must give.

use std::cmp::Reverse;

use bson::{Document, doc};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

pub(super) const COLLECTION: &str = "orders";
/// How many orders a query's result holds.
pub(super) const LIMIT: usize = 10;
const OPEN_PER_CUSTOMER: usize = 15;
const PAID_PER_CUSTOMER: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    #[serde(rename = "_id")]
    id: u32,
    customer: usize,
    status: Status,
    total: u32,
    note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Open,
    Paid,
}

/// One write to the order `id`.
pub(super) struct Write {
    pub(super) id: u32,
    pub(super) operation: Operation,
    /// Each customer whose result it changes, with the new result.
    pub(super) results: Vec<(usize, Vec<Order>)>,
}

#[derive(Clone)]
pub(super) enum Operation {
    Insert(Order),
    Set(Document),
    Delete,
}

#[derive(Clone, Copy)]
enum Kind {
    Insert,
    Delete,
    Pay,
    Reopen,
    ChangeTotal,
    ChangeCustomer,
    ChangeNote,
}

/// Each kind's share of twenty writes. The opposite kinds keep the number of open orders steady.
const MIX: [(Kind, usize); 7] = [
    (Kind::Insert, 4),
    (Kind::Delete, 4),
    (Kind::Pay, 2),
    (Kind::Reopen, 2),
    (Kind::ChangeTotal, 3),
    (Kind::ChangeCustomer, 2),
    (Kind::ChangeNote, 3),
];

/// A model of the collection.
pub(super) struct Shop {
    by_customer: Vec<Vec<Order>>,
    /// Only the customers below this number have a query, and only their orders are written.
    watched: usize,
    next_id: u32,
    rng: Rng,
}

impl Shop {
    pub(super) fn new(customers: usize, watched: usize, seed: u64) -> Self {
        let mut shop =
            Self { by_customer: Vec::new(), watched, next_id: 0, rng: Rng::with_seed(seed) };
        for customer in 0..customers {
            let statuses = [Status::Open; OPEN_PER_CUSTOMER].into_iter();
            let statuses = statuses.chain([Status::Paid; PAID_PER_CUSTOMER]);
            let orders = statuses.map(|status| shop.new_order(customer, status)).collect();
            shop.by_customer.push(orders);
        }
        shop
    }

    pub(super) fn orders(&self) -> impl Iterator<Item = &Order> {
        self.by_customer.iter().flatten()
    }

    /// The customer's largest open orders.
    pub(super) fn result(&self, customer: usize) -> Vec<Order> {
        let orders = self.by_customer[customer].iter();
        let mut open: Vec<_> = orders.filter(|order| order.status == Status::Open).collect();
        open.sort_by_key(|order| (Reverse(order.total), order.id));
        open.into_iter().take(LIMIT).cloned().collect()
    }

    /// Makes `count` writes to the model, and returns them in their order.
    pub(super) fn plan(&mut self, count: usize) -> Vec<Write> {
        let mix = MIX.into_iter().flat_map(|(kind, share)| std::iter::repeat_n(kind, share));
        let mut kinds: Vec<Kind> = mix.cycle().take(count).collect();
        // Shuffling only within each twenty means that no status can run out of orders.
        for twenty in kinds.chunks_mut(20) {
            self.rng.shuffle(twenty);
        }
        kinds.into_iter().map(|kind| self.write(kind)).collect()
    }

    fn write(&mut self, kind: Kind) -> Write {
        let status = if matches!(kind, Kind::Reopen) { Status::Paid } else { Status::Open };
        let (customer, index) = self.pick(status);
        let other = (customer + self.rng.usize(1..self.watched)) % self.watched;
        let before = [customer, other].map(|customer| (customer, self.result(customer)));

        let mut order = match kind {
            Kind::Insert => self.new_order(customer, Status::Open),
            _ => self.by_customer[customer].swap_remove(index),
        };
        let operation = match kind {
            Kind::Insert => Operation::Insert(order.clone()),
            Kind::Delete => Operation::Delete,
            Kind::Pay => {
                order.status = Status::Paid;
                Operation::Set(doc! { "status": "paid" })
            }
            Kind::Reopen => {
                order.status = Status::Open;
                Operation::Set(doc! { "status": "open" })
            }
            Kind::ChangeTotal => {
                order.total = self.total();
                Operation::Set(doc! { "total": i64::from(order.total) })
            }
            Kind::ChangeCustomer => {
                order.customer = other;
                Operation::Set(doc! { "customer": other as i64 })
            }
            Kind::ChangeNote => {
                order.note = self.note();
                Operation::Set(doc! { "note": &order.note })
            }
        };
        let id = order.id;
        if !matches!(operation, Operation::Delete) {
            self.by_customer[order.customer].push(order);
        }

        let changed = before.into_iter().filter_map(|(customer, before)| {
            Some((customer, self.result(customer))).filter(|(_, after)| *after != before)
        });
        Write { id, operation, results: changed.collect() }
    }

    /// A watched customer, and the index of one of that customer's orders with this status.
    fn pick(&mut self, status: Status) -> (usize, usize) {
        loop {
            let customer = self.rng.usize(..self.watched);
            let orders = &self.by_customer[customer];
            let index = self.rng.choice(0..orders.len());
            if let Some(index) = index.filter(|index| orders[*index].status == status) {
                return (customer, index);
            }
        }
    }

    fn new_order(&mut self, customer: usize, status: Status) -> Order {
        self.next_id += 1;
        Order { id: self.next_id, customer, status, total: self.total(), note: self.note() }
    }

    fn total(&mut self) -> u32 {
        self.rng.u32(..1_000_000)
    }

    fn note(&mut self) -> String {
        std::iter::repeat_with(|| self.rng.alphanumeric()).take(100).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_planned_results_lead_to_the_final_ones() {
        let mut shop = Shop::new(8, 5, 1);
        let mut results: Vec<_> = (0..8).map(|customer| shop.result(customer)).collect();
        for (customer, result) in shop.plan(2000).into_iter().flat_map(|write| write.results) {
            assert!(customer < 5 && results[customer] != result);
            results[customer] = result;
        }
        assert!((0..8).all(|customer| results[customer] == shop.result(customer)));
        let open = shop.orders().filter(|order| order.status == Status::Open);
        assert_eq!(open.count(), 8 * OPEN_PER_CUSTOMER);
    }
}
