//! Reads the steps of a guide from its Markdown.

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

/// A code block, and what the reader does with it.
#[derive(Debug, PartialEq)]
pub(crate) struct Step {
    pub(crate) line: usize,
    pub(crate) action: Action,
    pub(crate) text: String,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Run,
    RunAndFail,
    Retry,
    Expect,
    Write(String),
}

/// The steps in order, or the reason why a block cannot be tested.
pub(crate) fn steps(markdown: &str) -> Result<Vec<Step>, String> {
    let mut steps = Vec::new();
    let mut text = String::new();
    let mut info = String::new();
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        let line = || markdown[..range.start].matches('\n').count() + 1;
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                text.clear();
                info = match kind {
                    CodeBlockKind::Fenced(info) => info.into_string(),
                    CodeBlockKind::Indented => String::new(),
                };
            }
            Event::Text(part) => text.push_str(&part),
            Event::End(TagEnd::CodeBlock) => {
                let action = action(&info).map_err(|why| format!("line {}: {why}", line()))?;
                steps.extend(action.map(|action| Step {
                    line: line(),
                    action,
                    text: text.clone(),
                }));
            }
            Event::Start(Tag::HtmlBlock) => {
                let comment = markdown[range.clone()].trim().strip_prefix("<!-- sh");
                if let Some(commands) = comment.and_then(|rest| rest.strip_suffix("-->"))
                    && commands.starts_with(char::is_whitespace)
                {
                    let text = commands.trim().to_owned();
                    steps.push(Step { line: line(), action: Action::Run, text });
                }
            }
            _ => {}
        }
    }
    Ok(steps)
}

fn action(info: &str) -> Result<Option<Action>, String> {
    Ok(Some(match info.split_whitespace().collect::<Vec<_>>()[..] {
        ["sh"] => Action::Run,
        ["sh", "fails"] => Action::RunAndFail,
        ["sh", "retry"] => Action::Retry,
        ["text"] => Action::Expect,
        [language, "skip"] if !matches!(language, "rust" | "rs") => return Ok(None),
        [_, marker] if let Some(path) = marker.strip_prefix("file=") => Action::Write(path.into()),
        _ => {
            return Err(format!("a block marked {info:?} has no test; see apps/manual/src/lib.rs"));
        }
    }))
}

#[test]
fn blocks_and_comments_become_steps() {
    let markdown =
        "```js file=a.js\n1\n```\n<!-- sh kill $! -->\n\n<!-- shy -->\n\n```sh skip\nx\n```";
    let step = |line, action, text: &str| Step { line, action, text: text.into() };
    let expected = [step(1, Action::Write("a.js".into()), "1\n"), step(4, Action::Run, "kill $!")];
    assert_eq!(steps(markdown).unwrap(), expected);
}

#[test]
fn a_block_that_nothing_would_test_is_refused() {
    for info in ["", "rust", "rust skip", "sh typo", "toml"] {
        assert!(steps(&format!("Text\n```{info}\nx\n```")).unwrap_err().starts_with("line 2"));
    }
}
