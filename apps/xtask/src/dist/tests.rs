//! Unpacks both packages with the system's `ar` and `tar`. Shell scripts stand in for the programs,
//! so that no release build is needed.

use std::os::unix::fs::PermissionsExt;

use dispatcher_testkit::Scratch;

use super::*;

#[test]
fn the_archive_holds_programs_that_run_with_their_man_pages_and_the_manual() {
    let folder = Scratch::new("dist");
    folder.write("top.tar.gz", archive("top", &programs(&folder)).unwrap());

    let sh = |script: &str| shell(&folder, script);
    sh("tar -xzf top.tar.gz");

    for name in PROGRAMS {
        assert_eq!(sh(&format!("top/bin/{name} hello")), format!("{name} hello\n"));
        assert_eq!(sh(&format!("cat top/man/{name}.1")), format!("{name} man\n"));
        let zsh = sh(&format!("cat top/completions/{name}.zsh"));
        assert_eq!(zsh, format!("{name} completions zsh\n"));
        sh(&format!("test -f top/deploy/systemd/{name}.service"));
    }
    sh("test -f top/docs/guides/deploying.md");
}

#[test]
fn each_unit_of_the_deb_starts_a_packaged_program_on_a_packaged_config() {
    let folder = unpacked_deb();
    let sh = |script: &str| shell(&folder, script);

    for name in PROGRAMS {
        let unit = sh(&format!("cat usr/lib/systemd/system/{name}.service"));
        let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        assert_eq!(sh(&format!(".{start}")), format!("{name} --config /etc/{name}\n"));
        let config = sh(&format!("ls etc/{name}/*.toml"));
        assert!(sh("cat conffiles").contains(&format!("/{config}")), "{config} is no conffile");
        assert!(unit.contains(&format!("\nUser={name}\n")));
    }
}

#[test]
fn the_deb_puts_man_pages_and_completions_where_debian_looks_for_them() {
    let folder = unpacked_deb();
    let sh = |script: &str| shell(&folder, &format!("cd usr/share; {script}"));

    for name in PROGRAMS {
        assert_eq!(sh(&format!("gzip -dc man/man1/{name}.1.gz")), format!("{name} man\n"));
        for (shell, path) in [
            ("bash", format!("bash-completion/completions/{name}")),
            ("fish", format!("fish/vendor_completions.d/{name}.fish")),
            ("zsh", format!("zsh/vendor-completions/_{name}")),
        ] {
            assert_eq!(sh(&format!("cat {path}")), format!("{name} completions {shell}\n"));
        }
    }
    sh("test -f doc/dispatcher/docs/guides/deploying.md");
}

#[test]
fn the_debs_control_file_is_filled_in_and_its_scripts_parse() {
    let folder = unpacked_deb();
    let sh = |script: &str| shell(&folder, script);

    assert_eq!(sh("ar t package.deb"), "debian-binary\ncontrol.tar.gz\ndata.tar.gz\n");
    let control = sh("cat control");
    assert!(!control.contains("${"), "{control}");
    assert!(control.contains("\nArchitecture: arm64\n"), "{control}");
    assert!(control.contains("\nDepends: adduser, libc6 (>= 2.34)\n"), "{control}");
    sh("for script in postinst prerm postrm; do test -x $script; sh -n $script; done");
    // dpkg fails on a file whose folder has no entry before it.
    assert_eq!(sh("tar -tzf data.tar.gz | grep -c '^usr/bin/*$'"), "1\n");
}

fn unpacked_deb() -> Scratch {
    let folder = Scratch::new("dist");
    let platform =
        deb::Platform { architecture: "arm64".into(), libraries: "libc6 (>= 2.34)".into() };
    let package = deb::package(&programs(&folder), &platform, "Test <test@example.invalid>");
    folder.write("package.deb", package.unwrap());
    shell(&folder, "ar x package.deb; tar -xzf control.tar.gz; tar -xzf data.tar.gz");
    folder
}

/// Each prints its name and its arguments.
fn programs(folder: &Scratch) -> [Program; 2] {
    PROGRAMS.map(|name| {
        // A child writes the file. If this process had it open while another test forks, running
        // it would fail with "Text file busy".
        shell(folder, &format!(r#"printf '#!/bin/sh\necho {name} "$@"\n' > {name}"#));
        let path = folder.path().join(name);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        Program { name, path }
    })
}

fn shell(folder: &Scratch, script: &str) -> String {
    cargo::read(Command::new("sh").args(["-ec", script]).current_dir(folder.path())).unwrap()
}
