pub(crate) fn experiment(
    manager: &pinfork_mm::manager::Manager,
) -> anyhow::Result<pinfork_mm::Report> {
    Ok(manager.confirm())
}
