//! Runs the commands that dispatcherd prints for mongosh, as they are printed.

use dispatcher_testkit::{Mongo, tapeworm};

/// Gives the text mongosh's `db`, on Node's driver. mongosh waits for each call by itself, so here
/// the calls are collected and run afterwards, and the list of indexes is fetched beforehand.
const SHELL: &str = r#"
const [uri, text] = process.argv.slice(1);
const client = new (require("mongodb").MongoClient)(uri);
(async () => {
  const indexes = new Map();
  const evaluate = () => {
    const calls = [];
    const getCollection = (database, name) => {
      const collection = client.db(database).collection(name);
      return {
        getIndexes() {
          if (!indexes.has(name)) indexes.set(name, collection.indexes());
          return Array.isArray(indexes.get(name)) ? indexes.get(name) : [];
        },
        createIndex: (keys, options) => calls.push(() => collection.createIndex(keys, options)),
        unhideIndex: (index) => calls.push(() =>
          client.db(database).command({ collMod: name, index: { name: index, hidden: false } })),
      };
    };
    const db = {
      getSiblingDB: (database) => ({ getCollection: (name) => getCollection(database, name) }),
      adminCommand: (command) => calls.push(() => client.db("admin").command(command)),
    };
    new Function("db", text)(db);
    return calls;
  };
  evaluate();
  for (const [name, list] of indexes) indexes.set(name, await list);
  for (const call of evaluate()) await call();
  await client.close();
})();
"#;

/// Runs the first command in `output`, and fails unless the server accepts it.
pub(crate) async fn paste_fix(mongo: &Mongo, output: &str) {
    let (before, _) = output.split_once(" in mongosh").unwrap_or_else(|| panic!("{output}"));
    let (_, command) = before.rsplit_once("run ").unwrap();
    tapeworm().await.run(SHELL, &[&mongo.uri(), command]).await;
}
