//! A program's man page.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use dispatcher_core::Fault;

/// One page, in roff, for the program whose arguments are `T` and for all of its commands.
pub fn man_page<T: CommandFactory>() -> Result<String, Fault> {
    let mut page = Vec::new();
    render(&T::command(), &mut page)
        .map_err(|error| Fault::fatal(format!("cannot make the man page: {error}")))?;
    Ok(String::from_utf8_lossy(&page).into_owned())
}

fn render(program: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    // The version with its features is too long for the footer.
    let source = format!("{} {}", program.get_name(), env!("CARGO_PKG_VERSION"));
    let man = Man::new(program.clone()).source(source);
    man.render_title(page)?;
    man.render_name_section(page)?;
    man.render_synopsis_section(page)?;
    man.render_description_section(page)?;
    man.render_options_section(page)?;
    writeln!(page, ".SH USAGE")?;
    render_examples(program, page)?;
    writeln!(page, ".SH COMMANDS")?;
    render_commands(program, program.get_name(), page)
}

/// clap_mangen would refer to a page for each command instead.
fn render_commands(parent: &Command, prefix: &str, page: &mut Vec<u8>) -> io::Result<()> {
    for command in parent.get_subcommands() {
        let name = format!("{prefix} {}", command.get_name());
        let (man, mut sections) = (Man::new(command.clone().disable_help_flag(true)), Vec::new());
        man.render_description_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        writeln!(page, ".SS \"{name}\"")?;
        for line in String::from_utf8_lossy(&sections).lines() {
            if !line.starts_with(".SH") {
                writeln!(page, "{line}")?;
            }
        }
        render_examples(command, page)?;
        render_commands(command, &name, page)?;
    }
    Ok(())
}

fn render_examples(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let mut roff = clap_mangen::roff::Roff::new();
    roff.control("PP", []).control("nf", []);
    for line in command.get_after_help().map(ToString::to_string).unwrap_or_default().lines() {
        roff.text([clap_mangen::roff::roman(line)]);
    }
    roff.control("fi", []).to_writer(page)
}
