//! A real nginx, in one process, that writes only to its own folder.

use tidegate_testkit::Program;

use super::Folder;

/// `main` goes at the top of its `nginx.conf`, and `http` inside `http {}`.
pub(crate) fn start_nginx(folder: &Folder, main: &str, http: &str, port: u16) -> Program {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"));
    folder.write(
        "nginx.conf",
        &format!(
            "{main}\ndaemon off; master_process off; pid nginx.pid; error_log stderr emerg; events {{}}
            http {{ access_log access.log; {}\n{http}\n}}",
            temporary.concat()
        ),
    );
    let mut command = Program::command("nginx");
    Program::start(
        command.arg("-p").arg(folder.path("")).args(["-c", "nginx.conf", "-e", "stderr"]),
        port,
    )
}
